# One GPU node: the router, a vLLM worker for each GPU, the index and the KV pool.
# Settings and secrets come from .env in this folder; see docs/gpu-nodes.md.
name: warmroute

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-valkey: &valkey
  <<: *service
  image: valkey/valkey:9.1.0
  user: "999:999"
  # The password goes in on standard input, which keeps it out of the process list.
  entrypoint:
    - sh
    - -c
    - |
      exec valkey-server - --save '' "$$@" <<END
      requirepass "$$REDISCLI_AUTH"
      END
    - valkey-server
  healthcheck:
    test: [CMD, valkey-cli, -e, ping]
    interval: 5s

x-gpu: &gpu
  driver: nvidia
  capabilities: [gpu]

x-worker: &worker
  <<: *service
  image: ${VLLM_IMAGE:-warmroute-vllm:0.1.0}
  # A name that is missing here must not be looked up in a public registry.
  pull_policy: never
  # Each data-parallel rank takes the next port, hence the gap between the two event ports.
  command: >-
    ${MODEL:?set MODEL in deploy/.env}
    --served-model-name ${MODEL_NAME:-${MODEL}}
    --port 8000
    --enable-prefix-caching --enable-prompt-tokens-details --enable-scale-out
    --enable-auto-tool-choice --tool-call-parser ${TOOL_PARSER:?set TOOL_PARSER in deploy/.env}
    --shutdown-timeout 120
    --kv-events-config '{"enable_kv_cache_events": true,
    "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}'
    --kv-transfer-config '{"kv_connector": "OffloadingConnector", "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute", "kv_connector_extra_config": {
    "spec_name": "PoolSpec", "spec_module_path": "warmroute_pool.spec",
    "cpu_bytes_to_use": ${HOST_CACHE_BYTES:?set HOST_CACHE_BYTES in deploy/.env},
    "self_describing_kv_events": true,
    "secondary_tiers": [{"type": "ValkeyTier", "module_path": "warmroute_pool.tier"}]}}'
    ${VLLM_ARGS:-}
  environment:
    VLLM_API_KEY: ${WORKER_API_KEY:?set WORKER_API_KEY in deploy/.env}
    WARMROUTE_POOL_URL: redis://:${POOL_PASSWORD:?set POOL_PASSWORD in deploy/.env}@pool:6379
    HF_TOKEN: ${HF_TOKEN:-}
    VLLM_NO_USAGE_STATS: "1"
  networks:
    # The router finds all workers under this one name.
    workers:
      aliases: [workers]
    pool:
  volumes: [models:/home/vllm]
  tmpfs: ["/tmp:exec"]
  # Only a ceiling: a worker takes HOST_CACHE_BYTES and a little more.
  shm_size: 1024g
  ulimits:
    memlock: -1
  init: true
  stop_grace_period: 150s
  depends_on: [pool]
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
    interval: 10s
    start_period: 60m

services:
  router:
    <<: *service
    image: ${ROUTER_IMAGE:-warmroute:0.1.0}
    pull_policy: never
    command: [serve, --host, 0.0.0.0, --admin-host, 0.0.0.0]
    environment:
      WARMROUTE_DISCOVER: dns://workers:8000
      WARMROUTE_REDIS: redis://:${INDEX_PASSWORD:?set INDEX_PASSWORD in deploy/.env}@index:6379
      WARMROUTE_API_KEYS: ${API_KEYS:?set API_KEYS in deploy/.env}
      WARMROUTE_ADMIN_TOKEN: ${ADMIN_TOKEN:?set ADMIN_TOKEN in deploy/.env}
      WARMROUTE_WORKER_API_KEY: ${WORKER_API_KEY:?set WORKER_API_KEY in deploy/.env}
      WARMROUTE_SHUTDOWN_TIMEOUT: "120"
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8000
      - ${ADMIN_LISTEN:-127.0.0.1:8001}:8001
    networks: [workers, index]
    tmpfs: [/tmp]
    stop_grace_period: 130s
    depends_on: [index]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import socket; socket.create_connection(('127.0.0.1', 8000), 5)
      interval: 10s

  index:
    <<: *valkey
    command: [--maxmemory, 1gb, --maxmemory-policy, allkeys-lru]
    environment:
      REDISCLI_AUTH: ${INDEX_PASSWORD:?set INDEX_PASSWORD in deploy/.env}
    networks: [index]

  pool:
    <<: *valkey
    command: >-
      --maxmemory ${POOL_MEMORY:?set POOL_MEMORY in deploy/.env}
      --maxmemory-policy volatile-ttl --maxmemory-samples 64
    environment:
      REDISCLI_AUTH: ${POOL_PASSWORD:?set POOL_PASSWORD in deploy/.env}
    networks: [pool]

  worker-0:
    <<: *worker
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["0"]}]}}}
  worker-1:
    <<: *worker
    profiles: [2-gpus, 4-gpus, 8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["1"]}]}}}
  worker-2:
    <<: *worker
    profiles: [4-gpus, 8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["2"]}]}}}
  worker-3:
    <<: *worker
    profiles: [4-gpus, 8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["3"]}]}}}
  worker-4:
    <<: *worker
    profiles: [8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["4"]}]}}}
  worker-5:
    <<: *worker
    profiles: [8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["5"]}]}}}
  worker-6:
    <<: *worker
    profiles: [8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["6"]}]}}}
  worker-7:
    <<: *worker
    profiles: [8-gpus]
    deploy: {resources: {reservations: {devices: [{<<: *gpu, device_ids: ["7"]}]}}}

networks:
  # This one has a way out, for models and tokenizers.
  workers:
  index:
    internal: true
  pool:
    internal: true

volumes:
  models:
