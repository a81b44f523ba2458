{{/* `command` and `args` of a real worker. Takes root and its values. */}}
{{- define "warmroute.vllmCommand" -}}
{{- $model := .values -}}
{{- $events := dict "enable_kv_cache_events" true -}}
{{- $ports := include "warmroute.eventPorts" . | fromYaml -}}
{{- range $field, $port := dict "endpoint" $ports.events "replay_endpoint" $ports.replay -}}
  {{- /* vLLM publishes over IPv6 only on a port of its own choice, which it tells the router. */ -}}
  {{- $_ := set $events $field (printf "tcp://*:%d" (eq $.root.Values.ipFamily "IPv6" | ternary 0 (int $port))) -}}
{{- end -}}
{{- $args := concat (list "serve" $model.model "--served-model-name") $model.servedNames (list
  (print "--host=" (include "warmroute.anyAddress" .root))
  "--port=8000"
  (print "--tensor-parallel-size=" $model.tensorParallelSize)
  (print "--data-parallel-size=" $model.dataParallelSize)
  (print "--shutdown-timeout=" $model.drain.seconds)
  "--enable-prefix-caching"
  "--enable-prompt-tokens-details"
  "--enable-scale-out"
  "--disable-uvicorn-access-log"
  (print "--kv-events-config=" (toJson $events))) -}}
{{- with $model.toolCallParser -}}
  {{- $args = concat $args (list "--enable-auto-tool-choice" (print "--tool-call-parser=" .)) -}}
{{- end -}}
{{- with $model.reasoningParser }}{{ $args = append $args (print "--reasoning-parser=" .) }}{{ end -}}
{{- if $model.pooled -}}
  {{- $tier := merge (dict "type" "ValkeyTier" "module_path" "warmroute_pool.tier") $model.pool.options -}}
  {{- $connector := dict
    "spec_name" "PoolSpec"
    "spec_module_path" "warmroute_pool.spec"
    "cpu_bytes_to_use" (include "warmroute.bytes" $model.pool.hostCache | int64)
    "self_describing_kv_events" true
    "secondary_tiers" (list $tier) -}}
  {{- $transfer := dict
    "kv_connector" "OffloadingConnector"
    "kv_role" "kv_both"
    "kv_load_failure_policy" "recompute"
    "kv_connector_extra_config" $connector -}}
  {{- $args = append $args (print "--kv-transfer-config=" (toJson $transfer)) -}}
{{- end -}}
command:
  - sh
  - -c
  - |
    # /dev/shm outlives a crashed container, whose host cache would leave no room for the next one's.
    find /dev/shm -maxdepth 1 -name "vllm_*" -delete
    # A key from a file ends in a newline, which the router drops and vLLM would require.
    VLLM_API_KEY=$$(printf %s "$VLLM_API_KEY" | tr -d '\r\n')
    exec vllm "$@"
  - vllm
args: {{- include "warmroute.args" (concat $args $model.extraArgs) | nindent 2 }}
{{- end }}

{{/* The same for a simulated worker. */}}
{{- define "warmroute.simulatedCommand" -}}
{{- $ports := include "warmroute.eventPorts" . | fromYaml -}}
{{- $args := list
  "/tmp/simulated-model"
  (print "--host=" (include "warmroute.anyAddress" .root))
  "--port=8000"
  (print "--events-port=" $ports.events)
  (print "--replay-port=" $ports.replay)
  (print "--shutdown-timeout=" .values.drain.seconds) -}}
{{- range .values.servedNames }}{{ $args = append $args (print "--model=" .) }}{{ end -}}
command: [python, -m, warmroute_bench.worker]
args: {{- include "warmroute.args" (concat $args .values.extraArgs) | nindent 2 }}
{{- end }}

{{/* Takes a model's values. */}}
{{- define "warmroute.workerResources" -}}
{{- $resources := merge (.resources | default dict | deepCopy) (dict "requests" dict "limits" dict) -}}
{{- if not .simulated -}}
  {{- $gpus := mul .tensorParallelSize .dataParallelSize -}}
  {{- if and .gpuResource (not (hasKey $resources.limits .gpuResource)) -}}
    {{- $_ := set $resources.limits .gpuResource $gpus -}}
  {{- end -}}
  {{- if not (or $resources.requests.memory $resources.limits.memory) -}}
    {{- $_ := set $resources.requests "memory" (include "warmroute.mebibytes" (add .shmBytes (mul $gpus 8589934592))) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}
