# Two models, a Cluster as the pool, autoscaling, a Gateway and monitoring.
# It needs the Prometheus Operator, KEDA and the Gateway API.
router:
  image: {repository: example.com/warmroute}
  autoscaling: {enabled: true}
  settings:
    otlp_endpoint: http://collector.monitoring:4318

worker:
  image: {repository: example.com/warmroute-vllm}
  runtimeClassName: nvidia
  cache:
    persistentVolumeClaim: {claimName: models}

models:
  coder:
    model: Qwen/Qwen3-32B
    servedNames: [coder]
    toolCallParser: hermes
    reasoningParser: qwen3
    tensorParallelSize: 2
    pool: {hostCache: 32Gi, options: {threads: 8}}
    autoscaling:
      mode: keda
      maxReplicas: 6
      prometheusUrl: http://prometheus-operated.monitoring:9090
  small:
    model: meta-llama/Llama-3.1-8B-Instruct
    servedNames: [small]
    toolCallParser: llama3_json
    extraArgs: [--max-model-len=65536]
    surge: false

pool:
  mode: cluster
  shards: 3
  maxMemory: 200Gi
  extraConfig: [io-threads 4]
  resources:
    requests: {cpu: 4}

secrets:
  from:
    hfToken: {name: hugging-face, key: token}

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]

networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateways}
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

monitoring:
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  alerts: {enabled: true, labels: {release: prometheus}}
  dashboard: {enabled: true}
