# values.schema.json is made from this file by `python -m scripts.chart_schema`. The comment above
# a key describes it, and a line that starts with @schema adds JSON Schema keywords.

# Begins the name of every object. By default, the release's name and "warmroute".
# @schema {pattern: "^([a-z]([-a-z0-9]{0,35}[a-z0-9])?)?$"}
fullnameOverride: ""
# Added to every object and pod.
# @schema {additionalProperties: {type: string}}
commonLabels: {}
# For every pod, as in [{name: registry-login}].
# @schema {items: {type: object, required: [name]}}
imagePullSecrets: []
# The family that the pods listen on. In a dual-stack cluster, its primary one.
# @schema {enum: [IPv4, IPv6]}
ipFamily: IPv4

# The vLLM workers to run, as in `main: {model: Qwen/Qwen3-8B}`. Each entry takes any key of `worker`.
# @schema {additionalProperties: {$ref: "#/properties/worker"}}
# @schema {propertyNames: {pattern: "^[a-z0-9]([-a-z0-9]{0,18}[a-z0-9])?$"}}
models: {}

router:
  # Built from deploy/Dockerfile. No image is published.
  image:
    repository: ""
    # By default, the chart's appVersion.
    tag: ""
    # Wins over the tag.
    # @schema {pattern: "^(sha256:[0-9a-f]{64})?$"}
    digest: ""
    # @schema {enum: [IfNotPresent, Always, Never]}
    pullPolicy: IfNotPresent
  # @schema {minimum: 0}
  replicas: 2
  # vLLM pods that you already run: kubernetes://NAMESPACE/SERVICE[:PORT] or dns://NAME:PORT.
  # The chart adds a Role in each namespace named here.
  # @schema {uniqueItems: true}
  # @schema {items: {type: string, pattern: "^(kubernetes([+]https)?://[-a-z0-9]+/[-a-z0-9]+(:[-a-z0-9]+)?|dns([+]https)?://[-\\w.]+:[0-9]+)$"}}
  discover: []
  # vLLM servers at fixed addresses, as in http://gpu-1:8000.
  # @schema {uniqueItems: true, items: {type: string, pattern: "^https?://[^@?#\\s]+$"}}
  workers: []
  # The router's own settings (docs/settings.md), other than its addresses and secrets.
  settings:
    log_format: json
  # @schema {items: {type: string}}
  extraArgs: []
  tls:
    # A kubernetes.io/tls Secret. With it, both ports speak HTTPS.
    existingSecret: ""
  drain:
    # How long a terminating pod still takes requests, while balancers learn that it is leaving.
    # @schema {minimum: 1}
    delaySeconds: 10
    # How long its streams then get to finish.
    # @schema {minimum: 1}
    seconds: 300
  service:
    # @schema {enum: [ClusterIP, NodePort, LoadBalancer]}
    type: ClusterIP
    # @schema {minimum: 1, maximum: 65535}
    port: 8000
    # @schema {additionalProperties: {type: string}}
    annotations: {}
  # A HorizontalPodAutoscaler, which then owns the number of replicas.
  autoscaling:
    enabled: false
    # @schema {minimum: 1}
    minReplicas: 2
    # @schema {minimum: 1}
    maxReplicas: 8
    # Percent of the CPU request.
    # @schema {minimum: 1}
    targetCpu: 60
  # A PodDisruptionBudget, made only if there are always several replicas.
  disruptionBudget:
    enabled: true
    # @schema {type: [integer, string]}
    maxUnavailable: 1
  # For one process. Raise these with settings.processes (docs/sizing.md).
  # @schema {open: true}
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 4Gi}
  # Timings, laid over the chart's checks.
  probes:
    # @schema {open: true}
    startup: {periodSeconds: 2, failureThreshold: 60}
    # @schema {open: true}
    readiness: {periodSeconds: 2, timeoutSeconds: 3, failureThreshold: 3}
    # @schema {open: true}
    liveness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
  # @schema {open: true}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  # @schema {open: true}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  # These go into the pod or its container as they are.
  env: []
  volumes: []
  volumeMounts: []
  # @schema {additionalProperties: {type: string}}
  podLabels: {}
  # @schema {additionalProperties: {type: string}}
  podAnnotations: {}
  # @schema {additionalProperties: {type: string}}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  # One without a labelSelector gets that of these pods.
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}

# The defaults of each entry in `models`.
worker:
  # A Hugging Face id, or a folder in one of `volumes`.
  # @schema {pattern: "^([^-].*)?$"}
  model: ""
  # The names that clients ask for. By default, `model`.
  # @schema {uniqueItems: true, items: {type: string, pattern: "^[^-].*$"}}
  servedNames: []
  # vLLM's --tool-call-parser, such as hermes. Without it, requests with tools are refused.
  toolCallParser: ""
  # vLLM's --reasoning-parser, such as qwen3.
  reasoningParser: ""
  # More flags for `vllm serve`, one word each, as in [--max-model-len=65536]. No shell reads them.
  # @schema {items: {type: [string, number]}}
  extraArgs: []
  # Runs the simulated worker from the router's image. It needs no GPU and has no pool.
  simulated: false
  # Built from deploy/Dockerfile.vllm. Workers without the pool can use vllm/vllm-openai.
  image:
    repository: ""
    # By default, the chart's appVersion.
    tag: ""
    # Wins over the tag.
    # @schema {pattern: "^(sha256:[0-9a-f]{64})?$"}
    digest: ""
    # @schema {enum: [IfNotPresent, Always, Never]}
    pullPolicy: IfNotPresent
  # @schema {minimum: 0}
  replicas: 2
  # @schema {minimum: 1}
  tensorParallelSize: 1
  # Engines in each pod. The router treats each as a worker.
  # @schema {minimum: 1, maximum: 64}
  dataParallelSize: 1
  # Each pod asks for the product of those two sizes, unless resources.limits names it. Empty asks for none.
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # An account of your own, such as one that may read weights from a bucket.
  serviceAccountName: ""
  schedulerName: ""
  # These can fetch weights into the volume named cache.
  initContainers: []
  pool:
    # Whether these workers use the pool, if there is one.
    enabled: true
    # Host memory for each engine, through which every load and write passes (docs/sizing.md).
    # @schema {quantity: true}
    hostCache: 16Gi
    # The plug-in's options (docs/pool.md), as in {threads: 8}.
    options: {}
  # The size of /dev/shm, to which the host caches are added. It counts as the pod's memory.
  # @schema {quantity: true}
  sharedMemory: 4Gi
  # The volume for weights and compiled kernels, as in {persistentVolumeClaim: {claimName: models}}.
  # By default an emptyDir, so that each new pod downloads the model.
  # @schema {maxProperties: 1}
  cache: {}
  # An update starts one new pod before it stops an old one. Turn this off if there is no spare GPU.
  surge: true
  drain:
    # How long a terminating pod still takes requests, while routers learn that it is leaving.
    # @schema {minimum: 1}
    delaySeconds: 10
    # How long its streams then get to finish.
    # @schema {minimum: 1}
    seconds: 300
  autoscaling:
    # keda counts requests waiting in vLLM and in the router. hpa sees only the first, and needs an
    # adapter that serves vllm:num_requests_waiting as a pod metric.
    # @schema {enum: [none, keda, hpa]}
    mode: none
    # @schema {minimum: 1}
    minReplicas: 2
    # @schema {minimum: 1}
    maxReplicas: 8
    # Waiting requests for each pod.
    # @schema {minimum: 1}
    targetWaiting: 4
    # A removed worker takes its cache with it, so one goes only after this long of low load.
    # @schema {minimum: 1, maximum: 1800}
    scaleDownSeconds: 900
    # For keda: the Prometheus that scrapes this release.
    # @schema {pattern: "^(https?://[^@]+)?$"}
    prometheusUrl: ""
  # A PodDisruptionBudget, made only if there are always several replicas.
  disruptionBudget:
    enabled: true
    # @schema {type: [integer, string]}
    maxUnavailable: 1
  # Without a memory request, the chart asks for /dev/shm and 8Gi for each GPU.
  # @schema {open: true}
  resources:
    requests: {cpu: 4}
  # Timings, laid over the chart's checks. Startup allows 20 minutes to download and load the model.
  probes:
    # @schema {open: true}
    startup: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 240}
    # @schema {open: true}
    readiness: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
    # @schema {open: true}
    liveness: {periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
  # The official image has this user, whose files belong to group 0.
  # @schema {open: true}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  # @schema {open: true}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  # These go into the pod or its container as they are.
  env: []
  volumes: []
  volumeMounts: []
  # @schema {additionalProperties: {type: string}}
  podLabels: {}
  # @schema {additionalProperties: {type: string}}
  podAnnotations: {}
  # @schema {additionalProperties: {type: string}}
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  # One without a labelSelector gets that of these pods.
  topologySpreadConstraints: []

# Where the routers keep the index and the insights, and meet each other.
index:
  # existing uses the server, Sentinel group or Cluster in secrets.indexUrl.
  # @schema {enum: [single, existing]}
  mode: single
  # Valkey's maxmemory.
  # @schema {quantity: true}
  maxMemory: 1Gi
  # More lines for valkey.conf.
  # @schema {items: {type: string, pattern: "^[^\\n]*$"}}
  extraConfig: []
  # Without a memory request or limit, both are maxMemory, a quarter more, and 256Mi.
  # @schema {open: true}
  resources:
    requests: {cpu: 250m}
  # These go into the pod as they are.
  # @schema {additionalProperties: {type: string}}
  podLabels: {}
  # @schema {additionalProperties: {type: string}}
  podAnnotations: {}
  # @schema {additionalProperties: {type: string}}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  topologySpreadConstraints: []

# Where workers share their KV cache. It runs only if a model uses it or `clients` is set.
pool:
  # existing uses the server or Cluster in secrets.poolUrl.
  # @schema {enum: [single, cluster, existing, none]}
  mode: single
  # The Cluster's primaries. Changing this empties the pool.
  # @schema {minimum: 2, maximum: 100}
  shards: 3
  # Valkey's maxmemory, for each node (docs/sizing.md).
  # @schema {quantity: true}
  maxMemory: 32Gi
  # Your own vLLM pods that use this pool, as NetworkPolicy peers.
  # @schema {items: {type: object, minProperties: 1}}
  clients: []
  # More lines for valkey.conf, as in [io-threads 4].
  # @schema {items: {type: string, pattern: "^[^\\n]*$"}}
  extraConfig: []
  # A PodDisruptionBudget, made only for a Cluster.
  disruptionBudget:
    enabled: true
    # @schema {type: [integer, string]}
    maxUnavailable: 1
  # Without a memory request or limit, both are maxMemory, a quarter more, and 256Mi.
  # @schema {open: true}
  resources:
    requests: {cpu: 1}
  # These go into the pod as they are.
  # @schema {additionalProperties: {type: string}}
  podLabels: {}
  # @schema {additionalProperties: {type: string}}
  podAnnotations: {}
  # @schema {additionalProperties: {type: string}}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  # One without a labelSelector gets that of these pods.
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}

# Common to the index and the pool.
valkey:
  image:
    repository: valkey/valkey
    tag: 9.1.0
    # Wins over the tag.
    # @schema {pattern: "^(sha256:[0-9a-f]{64})?$"}
    digest: ""
    # @schema {enum: [IfNotPresent, Always, Never]}
    pullPolicy: IfNotPresent
  # @schema {open: true}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 999
    runAsGroup: 999
    fsGroup: 999
    seccompProfile: {type: RuntimeDefault}
  # @schema {open: true}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

# Keys and passwords left empty are generated once, and read back from the cluster on upgrade.
# `helm template` and Argo CD cannot read them back, so use existingSecret there (docs/kubernetes.md).
secrets:
  # Replaces the chart's Secret. Its keys are the names below in the form api-key.
  existingSecret: ""
  # Takes single entries from other Secrets, as in `hfToken: {name: hugging-face, key: token}`.
  # @schema {propertyNames: {enum: [apiKey, tenants, adminToken, saltSecret, workerKey, hfToken, indexUrl, poolUrl]}}
  # @schema {additionalProperties: {type: object, required: [name, key], additionalProperties: false, properties: {name: {type: string, minLength: 1}, key: {type: string, minLength: 1}}}}
  from: {}
  # What clients send. Separate several with commas; each has a cache of its own.
  apiKey: ""
  # More keys, with limits and priorities (docs/tenants.md). In a Secret, this is JSON.
  # @schema {additionalProperties: {type: object, required: [keys]}}
  tenants: {}
  # For the dashboard, the admin API and the router's metrics.
  adminToken: ""
  # Separates tenants' caches. Changing it makes them all cold.
  saltSecret: ""
  # The workers' --api-key. Set it if workers that you already run have one.
  workerKey: ""
  # For gated models. Workers download the weights with it, and routers the tokenizer.
  hfToken: ""
  # For the chart's own Valkey servers. Any text will do.
  indexPassword: ""
  poolPassword: ""
  # For mode existing, as in redis://:PASSWORD@HOST:6379, with the password percent-encoded.
  indexUrl: ""
  poolUrl: ""

# The routers' account. The other pods get no token.
serviceAccount:
  create: true
  # By default, the same as the router's Deployment.
  name: ""
  # @schema {additionalProperties: {type: string}}
  annotations: {}
rbac:
  # Lets that account get, list and watch EndpointSlices in the namespaces that have workers.
  create: true

# vLLM's event ports carry prompts in the clear, and its /invocations route ignores the API key.
networkPolicy:
  enabled: true
  # Who may reach the router's main port, as NetworkPolicy peers. Empty is anyone.
  # @schema {items: {type: object, minProperties: 1}}
  clients: []
  # Who may reach the admin port and the workers' HTTP port, which has their metrics. Empty is nobody.
  # @schema {items: {type: object, minProperties: 1}}
  monitoring: []
  # Closes vLLM pods that you already run to all but the routers, `monitoring` and each other,
  # as in [{namespace: llm, matchLabels: {app: vllm}, port: 8000}]. The port is the one for `monitoring`.
  # @schema {items: {type: object, required: [namespace, matchLabels], additionalProperties: false, properties: {namespace: {type: string}, port: {type: integer}, matchLabels: {type: object, minProperties: 1}}}}
  existingWorkers: []
  egress:
    # Limits routers and workers to DNS, the release's own parts, the collector and what follows.
    enabled: true
    # Open to every pod that needs names. Policies see the resolver's own port, which is 5353 on OpenShift.
    # @schema {minItems: 1, items: {type: integer, minimum: 1, maximum: 65535}}
    dnsPorts: [53, 5353]
    # Open to routers at any address. Policies see the API server's own port, not its Service's.
    # @schema {items: {type: integer, minimum: 1, maximum: 65535}}
    apiServerPorts: [443, 6443, 8443]
    # Open to routers and workers at any address, for models and tokenizers.
    # @schema {items: {type: integer, minimum: 1, maximum: 65535}}
    downloadPorts: [443]
    # The event and replay ports of workers given by URL or DNS name. Each further rank adds 1 to both.
    # @schema {items: {type: integer, minimum: 1, maximum: 65535}}
    eventPorts: [5557, 5657]
    # The ports of an existing index or pool.
    # @schema {items: {type: integer, minimum: 1, maximum: 65535}}
    redisPorts: [6379, 6380, 26379]
    # More egress rules for routers and workers.
    # @schema {items: {type: object}}
    extra: []

# Publishes /v1 on the main port. The admin port is never published.
ingress:
  enabled: false
  className: ""
  host: ""
  # A kubernetes.io/tls Secret for that host.
  tlsSecret: ""
  # How long a request may stay silent. The chart tells ingress-nginx, NGINX Ingress and HAProxy.
  # @schema {minimum: 1}
  timeoutSeconds: 3600
  # These win over the chart's.
  # @schema {additionalProperties: {type: string}}
  annotations: {}

# The same through the Gateway API.
httpRoute:
  enabled: false
  # As in [{name: public, namespace: gateways}].
  # @schema {items: {type: object, required: [name]}}
  parentRefs: []
  # @schema {items: {type: string}}
  hostnames: []
  # How long a whole request may take. 0 is no limit.
  # @schema {minimum: 0, maximum: 99999}
  timeoutSeconds: 3600
  # @schema {additionalProperties: {type: string}}
  annotations: {}

monitoring:
  # For the Prometheus Operator: scrapes the routers, with the admin token, and the workers.
  serviceMonitor:
    enabled: false
    # @schema {pattern: "^[0-9]+[sm]$"}
    interval: 15s
    # What your Prometheus selects, often {release: NAME}.
    # @schema {additionalProperties: {type: string}}
    labels: {}
    # How to verify the routers, if router.tls is set.
    tlsConfig: {}
  # A PrometheusRule. docs/troubleshooting.md explains each alert.
  alerts:
    enabled: false
    # What your Prometheus selects.
    # @schema {additionalProperties: {type: string}}
    labels: {}
    # Added to each alert, for routing.
    # @schema {additionalProperties: {type: string}}
    alertLabels: {}
    # Names of alerts to leave out.
    # @schema {items: {type: string}}
    disabled: []
    # The share of requests that may fail.
    # @schema {minimum: 0, maximum: 1}
    errorShare: 0.05
    # The 95th percentile of the time to first token.
    # @schema {type: number, exclusiveMinimum: 0}
    firstTokenSeconds: 20
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    # @schema {additionalProperties: {type: string}}
    labels: {grafana_dashboard: "1"}
    # @schema {additionalProperties: {type: string}}
    annotations: {}

# `helm test`
test:
  # The models that get a completion. By default all of them, so list the others if one only embeds.
  # @schema {items: {type: string}}
  models: []
