{{- $name := include "warmroute.name" . }}
{{- $route := .Values.httpRoute }}
{{- if $route.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "warmroute.metadata" (dict "root" . "component" "router" "name" $name "annotations" $route.annotations) }}
spec:
  parentRefs: {{- toYaml $route.parentRefs | nindent 4 }}
  {{- with $route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: {{ $name }}, port: {{ .Values.router.service.port }}}
      # Envoy's default would end every answer after 15 seconds.
      timeouts: {request: {{ $route.timeoutSeconds }}s}
{{- end }}
