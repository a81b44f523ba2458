# Routers in front of vLLM pods that already run behind the Service `vllm` in the namespace `llm`.
router:
  image: {repository: example.com/warmroute}
  discover: ["kubernetes://llm/vllm:8000"]

secrets:
  from:
    # Their --api-key, in a Secret in the release's namespace. Leave this out if they have none.
    workerKey: {name: vllm, key: api-key}

networkPolicy:
  # Leave this out while some clients still call those pods directly.
  existingWorkers:
    - {namespace: llm, matchLabels: {app: vllm}}
