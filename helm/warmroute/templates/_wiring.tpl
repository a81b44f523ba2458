{{/* YAML: each entry of `models` laid over `worker`, with what follows from it. */}}
{{- define "warmroute.models" -}}
{{- $models := dict -}}
{{- range $key, $own := .Values.models -}}
  {{- $model := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $own) -}}
  {{- /* Two kinds of volume cannot be merged. */ -}}
  {{- if hasKey $own "cache" }}{{ $_ := set $model "cache" $own.cache }}{{ end -}}
  {{- $pooled := and $model.pool.enabled (not $model.simulated) (ne $.Values.pool.mode "none") -}}
  {{- $hostCache := $pooled | ternary (include "warmroute.bytes" $model.pool.hostCache) "0" -}}
  {{- $_ := set $model "pooled" $pooled -}}
  {{- $_ := set $model "shmBytes" (add (include "warmroute.bytes" $model.sharedMemory) (mul $hostCache $model.dataParallelSize) | toString) -}}
  {{- $_ := set $model "name" (printf "%s-vllm-%s" (include "warmroute.name" $) $key) -}}
  {{- $_ := set $model "servedNames" ($model.servedNames | default (list $model.model)) -}}
  {{- $_ := set $models $key $model -}}
{{- end -}}
{{- toYaml $models -}}
{{- end }}

{{/* Not empty if some model has this field set. Takes root and field. */}}
{{- define "warmroute.anyModel" -}}
{{- range include "warmroute.models" .root | fromYaml }}{{ if get . $.field }}true{{ end }}{{ end -}}
{{- end }}

{{/* Not empty if the chart runs the pool's store. */}}
{{- define "warmroute.runsPool" -}}
{{- if has .Values.pool.mode (list "single" "cluster") -}}
  {{- if or .Values.pool.clients (include "warmroute.anyModel" (dict "root" . "field" "pooled")) }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* A YAML list: the router's `discover`. */}}
{{- define "warmroute.discover" -}}
{{- $sources := list -}}
{{- range include "warmroute.models" . | fromYaml -}}
  {{- $sources = append $sources (printf "kubernetes://%s/%s:http" $.Release.Namespace .name) -}}
{{- end -}}
{{- concat $sources .Values.router.discover | uniq | toYaml -}}
{{- end }}

{{/* A YAML list: the namespaces that a list of sources names. */}}
{{- define "warmroute.namespaces" -}}
{{- $namespaces := list -}}
{{- range . -}}
  {{- if hasPrefix "kubernetes" . }}{{ $namespaces = append $namespaces (urlParse .).host }}{{ end -}}
{{- end -}}
{{- uniq $namespaces | toYaml -}}
{{- end }}

{{- define "warmroute.scheme" -}}
{{- .Values.router.tls.existingSecret | empty | ternary "http" "https" -}}
{{- end }}

{{/* YAML: a worker's ports. Each data-parallel rank adds its number, so the two lie far apart. */}}
{{- define "warmroute.eventPorts" -}}
events: 5557
replay: 5657
{{- end }}
