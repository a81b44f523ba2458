{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if $monitor.enabled }}
{{- $name := include "warmroute.name" . }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "warmroute.metadata" (dict "root" . "component" "monitoring" "name" $name "labels" $monitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "warmroute.selector" (dict "root" . "component" "admin") | nindent 6 }}
  endpoints:
    - port: admin
      path: /metrics
      scheme: {{ include "warmroute.scheme" . }}
      interval: {{ $monitor.interval }}
      authorization:
        credentials: {{ include "warmroute.secretRef" (dict "root" . "entry" "adminToken") }}
      {{- with $monitor.tlsConfig }}
      tlsConfig: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if .Values.models }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "warmroute.metadata" (dict "root" . "component" "monitoring" "name" (print $name "-vllm") "labels" $monitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "warmroute.selector" (dict "root" . "component" "worker") | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ $monitor.interval }}}
{{- end }}
{{- end }}
