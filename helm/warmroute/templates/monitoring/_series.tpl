{{/* PromQL matchers for this release. The Prometheus Operator names a job after its Service. */}}
{{- define "warmroute.routerSeries" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "warmroute.name" . }}-admin"
{{- end }}

{{- define "warmroute.workerSeries" -}}
namespace="{{ .Release.Namespace }}", job=~"{{ include "warmroute.name" . }}-vllm-.+"
{{- end }}

{{/* The text of a file of queries, with those matchers filled in. Takes root and file. */}}
{{- define "warmroute.queries" -}}
{{- .root.Files.Get .file | replace "ROUTERS" (include "warmroute.routerSeries" .root) | replace "WORKERS" (include "warmroute.workerSeries" .root) -}}
{{- end }}
