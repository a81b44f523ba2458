{{- $alerts := .Values.monitoring.alerts }}
{{- if $alerts.enabled }}
{{- $name := include "warmroute.name" . }}
{{- $text := include "warmroute.queries" (dict "root" . "file" "files/alerts.yaml")
  | replace "ERROR_SHARE" (toJson $alerts.errorShare)
  | replace "FIRST_TOKEN_SECONDS" (toJson $alerts.firstTokenSeconds) }}
{{- $rules := list }}
{{- $unknown := $alerts.disabled }}
{{- range fromYamlArray $text }}
  {{- $unknown = without $unknown .alert }}
  {{- $_ := mergeOverwrite .labels $alerts.alertLabels }}
  {{- if not (has .alert $alerts.disabled) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
{{- range $unknown }}{{ fail (printf "monitoring.alerts.disabled: there is no alert named %s" .) }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "warmroute.metadata" (dict "root" . "component" "monitoring" "name" $name "labels" $alerts.labels) }}
spec:
  groups:
    - name: {{ $name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
