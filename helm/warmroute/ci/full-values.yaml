# One model on two GPUs, with a pool and an Ingress.
router:
  image: {repository: example.com/warmroute}
worker:
  image: {repository: example.com/warmroute-vllm}

models:
  main:
    model: Qwen/Qwen3-8B
    toolCallParser: hermes
    reasoningParser: qwen3

pool:
  maxMemory: 128Gi

ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  tlsSecret: llm-tls
