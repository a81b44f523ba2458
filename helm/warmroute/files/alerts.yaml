# The chart replaces ROUTERS and WORKERS with label matchers, and the other capitals with values.
- alert: WarmrouteDown
  expr: absent(up{ROUTERS} == 1)
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: No router answers Prometheus.

- alert: WarmrouteNoWorkers
  # A router with no worker has no worker_up series.
  expr: |-
    max by (namespace, job) (warmroute_held_requests{ROUTERS})
      unless on (namespace, job) (warmroute_worker_up{ROUTERS} == 1)
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: No worker is up, so every request gets 503.

- alert: WarmrouteWorkerDown
  expr: min by (namespace, job, worker) (warmroute_worker_up{ROUTERS}) == 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.worker }} fails a router's checks."

- alert: WarmrouteDiscoveryFailing
  expr: min by (namespace, job, source) (warmroute_discovery_up{ROUTERS}) == 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: "A router cannot read {{ $labels.source }}, so it will miss new workers."

- alert: WarmrouteErrors
  expr: |-
    sum by (namespace, job) (rate(gen_ai_server_request_duration_seconds_count{ROUTERS, http_response_status_code=~"5.."}[5m]))
      / sum by (namespace, job) (rate(gen_ai_server_request_duration_seconds_count{ROUTERS}[5m])) > ERROR_SHARE
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "{{ $value | humanizePercentage }} of requests fail."

- alert: WarmrouteSlowFirstToken
  expr: |-
    histogram_quantile(0.95, sum by (namespace, job, gen_ai_request_model, le) (
      rate(gen_ai_server_time_to_first_token_seconds_bucket{ROUTERS}[5m]))) > FIRST_TOKEN_SECONDS
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "One request in 20 to {{ $labels.gen_ai_request_model }} waits over {{ $value | humanizeDuration }} for its first token."

- alert: WarmrouteOverloaded
  expr: sum by (namespace, job) (warmroute_held_requests{ROUTERS}) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Requests keep waiting in the routers for room on a worker.

- alert: WarmrouteEventsSilent
  # A worker that has never sent a batch has no series for them.
  expr: |-
    sum by (namespace, job, worker) (
      rate(warmroute_worker_prompt_tokens_total{ROUTERS}[10m]) - rate(warmroute_worker_cached_tokens_total{ROUTERS}[10m])
    ) > 50
      unless sum by (namespace, job, worker) (rate(warmroute_kv_events_total{ROUTERS, kind="batches"}[10m])) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.worker }} computes prompts, but none of its KV events arrive."

- alert: WarmrouteEventsLost
  expr: sum by (namespace, job, worker) (increase(warmroute_kv_events_total{ROUTERS, kind=~"gaps|unreadable"}[15m])) > 10
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: "KV events from {{ $labels.worker }} are being lost or cannot be read."

- alert: WarmrouteTokensEstimated
  expr: |-
    sum by (namespace, job, model) (rate(warmroute_tokenizations_total{ROUTERS, kind="estimate"}[10m]))
      / sum by (namespace, job, model) (rate(warmroute_tokenizations_total{ROUTERS, kind=~"local|worker|estimate"}[10m])) > 0.5
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "Most requests to {{ $labels.model }} are routed without their tokens."

- alert: WarmrouteIndexDown
  expr: sum by (namespace, job) (rate(warmroute_insight_turns_total{ROUTERS, kind="unsaved"}[5m])) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The routers cannot write to the index, so each routes on its own load.

- alert: WarmroutePoolDown
  expr: min by (namespace, job) (vllm:warmroute_pool_up{WORKERS}) == 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: "A worker of {{ $labels.job }} cannot use the pool, so conversations that move are recomputed."
