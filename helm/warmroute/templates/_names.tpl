{{/* At most 37 characters, which leaves room for "-vllm-" and a model's key in a Service's name. */}}
{{- define "warmroute.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = print "warmroute-" $name }}{{ end -}}
{{- if not (contains "warmroute" $name) }}{{ $name = print $name "-warmroute" }}{{ end -}}
{{- if gt (len $name) 37 }}{{ $name = printf "%s-%s" (trunc 30 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{- define "warmroute.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "warmroute.name" .) -}}
{{- end }}

{{/* A part is a dict of root and component, and for a worker also its key in `models`. */}}
{{- define "warmroute.selector" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- with .key }}
warmroute/model: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes a part, with optional labels. The selector's win, so that no value can break it. */}}
{{- define "warmroute.labels" -}}
{{- $labels := dict "app.kubernetes.io/managed-by" .root.Release.Service -}}
{{- /* Versions stay off pods, or each release of the chart would restart them and empty the caches. */ -}}
{{- if not .pod -}}
  {{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
  {{- $_ := set $labels "helm.sh/chart" (printf "warmroute-%s" .root.Chart.Version | replace "+" "_") -}}
{{- end -}}
{{- mergeOverwrite $labels .root.Values.commonLabels (.labels | default dict) (include "warmroute.selector" . | fromYaml) | toYaml -}}
{{- end }}

{{/* Takes a part and name, with optional namespace, labels and annotations. */}}
{{- define "warmroute.metadata" -}}
metadata:
  name: {{ .name | quote }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" . | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
