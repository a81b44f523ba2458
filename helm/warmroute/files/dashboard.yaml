# Rows of panels. A panel's queries are by legend. The chart lays them out, and replaces ROUTERS and
# WORKERS with label matchers and WINDOW with Grafana's rate interval.
- title: Now
  type: stat
  panels:
    - title: Workers up
      about: Those that pass some router's checks.
      queries:
        up: sum(max by (worker) (warmroute_worker_up{ROUTERS})) or vector(0)
    - title: Requests
      unit: reqps
      about: Everything but the probes.
      queries:
        requests: sum(rate(gen_ai_server_request_duration_seconds_count{ROUTERS}[WINDOW]))
    - title: Cache hits
      unit: percentunit
      about: The share of prompt tokens that were not computed again.
      queries:
        hits: sum(rate(warmroute_worker_cached_tokens_total{ROUTERS}[WINDOW])) / sum(rate(warmroute_worker_prompt_tokens_total{ROUTERS}[WINDOW]))
    - title: First token, p95
      unit: s
      about: Of streams, from arrival at the router.
      queries:
        p95: histogram_quantile(0.95, sum by (le) (rate(gen_ai_server_time_to_first_token_seconds_bucket{ROUTERS}[WINDOW])))
    - title: Held
      about: Requests waiting in the routers for room on a worker.
      queries:
        held: sum(warmroute_held_requests{ROUTERS})
    - title: Output tokens a second
      about: Of all tenants.
      queries:
        tokens: sum(rate(warmroute_tenant_tokens_total{ROUTERS, kind="output"}[WINDOW]))

- title: Clients
  panels:
    - title: Requests by status
      unit: reqps
      about: 499 is a client that left. A stream that broke has its error's status.
      queries:
        "{{http_response_status_code}}": sum by (http_response_status_code) (rate(gen_ai_server_request_duration_seconds_count{ROUTERS}[WINDOW]))
        retries: sum(rate(warmroute_retries_total{ROUTERS}[WINDOW]))
    - title: Time to first token
      unit: s
      about: Of streams, with any hold and retries.
      queries:
        "{{gen_ai_request_model}} p50": histogram_quantile(0.5, sum by (gen_ai_request_model, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket{ROUTERS}[WINDOW])))
        "{{gen_ai_request_model}} p95": histogram_quantile(0.95, sum by (gen_ai_request_model, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket{ROUTERS}[WINDOW])))
    - title: Time per output token
      unit: s
      about: Each stream's mean after its first token.
      queries:
        "{{gen_ai_request_model}} p50": histogram_quantile(0.5, sum by (gen_ai_request_model, le) (rate(gen_ai_server_time_per_output_token_seconds_bucket{ROUTERS}[WINDOW])))
        "{{gen_ai_request_model}} p95": histogram_quantile(0.95, sum by (gen_ai_request_model, le) (rate(gen_ai_server_time_per_output_token_seconds_bucket{ROUTERS}[WINDOW])))
    - title: Time in the router, p95
      unit: s
      about: Tokenizing, and any wait for room on a worker.
      queries:
        "{{gen_ai_request_model}}": histogram_quantile(0.95, sum by (gen_ai_request_model, le) (rate(warmroute_hold_seconds_bucket{ROUTERS}[WINDOW])))
    - title: Requests by tenant
      unit: reqps
      about: The ten busiest, with the requests that were refused.
      queries:
        "{{tenant}}": topk(10, sum by (tenant) (rate(warmroute_tenant_requests_total{ROUTERS}[WINDOW])))
    - title: Prompt tokens a second by tenant
      about: The ten busiest.
      queries:
        "{{tenant}}": topk(10, sum by (tenant) (rate(warmroute_tenant_tokens_total{ROUTERS, kind="prompt"}[WINDOW])))

- title: Cache
  panels:
    - title: Hits by worker
      unit: percentunit
      about: From the usage that each worker reports.
      queries:
        "{{worker}}": sum by (worker) (rate(warmroute_worker_cached_tokens_total{ROUTERS}[WINDOW])) / sum by (worker) (rate(warmroute_worker_prompt_tokens_total{ROUTERS}[WINDOW]))
    - title: Tokens lost a second by cause
      about: The router's own dashboard shows the conversations, and the fix for each cause.
      queries:
        "{{cause}}": sum by (cause) (rate(warmroute_cache_lost_tokens_total{ROUTERS}[WINDOW]))
    - title: Wrong predictions
      unit: percentunit
      about: Requests whose cached tokens differed from what the index said.
      queries:
        wrong: sum(rate(warmroute_worker_mispredictions_total{ROUTERS}[WINDOW])) / sum(rate(warmroute_worker_predictions_total{ROUTERS}[WINDOW]))
    - title: Blocks in the index
      about: Every router holds the whole index, so this is the largest count.
      queries:
        "{{worker}}": max by (worker) (warmroute_worker_confirmed_blocks{ROUTERS})
    - title: KV events
      unit: ops
      about: Summed over routers. Gaps, resets, orphans and unreadable batches are faults.
      queries:
        "{{kind}}": sum by (kind) (rate(warmroute_kv_events_total{ROUTERS}[WINDOW]))
    - title: Where tokens come from
      unit: reqps
      about: Local is fastest. An estimate cannot be matched against the index.
      queries:
        "{{kind}}": sum by (kind) (rate(warmroute_tokenizations_total{ROUTERS}[WINDOW]))

- title: Workers
  panels:
    - title: Requests in flight
      about: Summed over routers.
      queries:
        "{{worker}}": sum by (worker) (warmroute_worker_in_flight{ROUTERS})
    - title: Prefill wait
      unit: s
      about: How long the routers expect a new prompt to queue.
      queries:
        "{{worker}}": max by (worker) (warmroute_worker_prefill_wait_seconds{ROUTERS})
    - title: Prefill tokens a second
      about: The speed that the routers have learned, on a cold prompt of 4,096 tokens.
      queries:
        "{{worker}}": avg by (worker) (warmroute_worker_prefill_tokens_per_second{ROUTERS})

- title: vLLM
  needs: workers
  panels:
    - title: KV memory in use
      unit: percentunit
      about: Held by running requests. Cached blocks do not count.
      queries:
        "{{pod}}": max by (pod) (vllm:kv_cache_usage_perc{WORKERS})
    - title: Requests waiting
      about: In vLLM's own queue.
      queries:
        "{{pod}}": sum by (pod) (vllm:num_requests_waiting{WORKERS})
    - title: Preemptions
      unit: ops
      about: Requests that vLLM put back for want of KV memory.
      queries:
        "{{pod}}": sum by (pod) (rate(vllm:num_preemptions_total{WORKERS}[WINDOW]))

- title: Pool
  needs: pool
  panels:
    - title: Prompt tokens a second by source
      about: external_kv_transfer is host memory or the pool.
      queries:
        "{{source}}": sum by (source) (rate(vllm:prompt_tokens_by_source_total{WORKERS}[WINDOW]))
    - title: Pool traffic
      unit: Bps
      about: Blocks that really moved.
      queries:
        read: sum(rate(vllm:kv_offload_tiering_read_bytes_total{WORKERS}[WINDOW]))
        written: sum(rate(vllm:kv_offload_tiering_write_bytes_total{WORKERS}[WINDOW]))
    - title: Pool faults
      about: Engines cut off from the pool, failed calls a second, and loads a second that the routers declined as slower than computing.
      queries:
        cut off: sum(1 - vllm:warmroute_pool_up{WORKERS})
        failed calls: sum(rate(vllm:warmroute_pool_errors_total{WORKERS}[WINDOW]))
        declined loads: sum(rate(warmroute_worker_declined_loads_total{ROUTERS}[WINDOW]))
