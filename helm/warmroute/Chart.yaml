apiVersion: v2
name: warmroute
description: A prefix-aware router for vLLM, with its index, a shared KV pool and optional workers
type: application
version: 0.1.0
appVersion: 0.1.0
# Workers drain with the kubelet's own preStop sleep.
kubeVersion: ">=1.30.0-0"
keywords: [vllm, llm, inference, router, kv-cache]
annotations:
  licenses: Apache-2.0
