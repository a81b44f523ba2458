{{- if eq .Values.index.mode "single" }}
{{- $eviction := list "maxmemory-policy allkeys-lru" }}
{{- include "warmroute.valkey" (dict "root" . "component" "index" "values" .Values.index "eviction" $eviction "nodes" 1) }}
{{- end }}
