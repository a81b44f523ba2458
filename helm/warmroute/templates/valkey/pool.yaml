{{- if include "warmroute.runsPool" . }}
{{- $eviction := list "maxmemory-policy volatile-ttl" "maxmemory-samples 64" }}
{{- $nodes := eq .Values.pool.mode "cluster" | ternary (int .Values.pool.shards) 1 }}
{{- include "warmroute.valkey" (dict "root" . "component" "pool" "values" .Values.pool "eviction" $eviction "nodes" $nodes) }}
{{- end }}
