{{- $name := include "warmroute.name" . }}
{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- $seconds := int $ingress.timeoutSeconds }}
{{- $body := .Values.router.settings.max_body_bytes | default 33554432 | int64 | toString }}
{{- /* Proxies' defaults cut a stream after a silent minute, buffer it, and refuse bodies over 1 MB. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-read-timeout" (print $seconds)
  "nginx.ingress.kubernetes.io/proxy-send-timeout" (print $seconds)
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-body-size" $body
  "nginx.org/proxy-read-timeout" (print $seconds "s")
  "nginx.org/proxy-send-timeout" (print $seconds "s")
  "nginx.org/proxy-buffering" "false"
  "nginx.org/client-max-body-size" $body
  "haproxy.org/timeout-server" (print $seconds "s") }}
{{- if .Values.router.tls.existingSecret }}
{{- $_ := merge $annotations (dict
  "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" "nginx.org/ssl-services" $name "haproxy.org/server-ssl" "true") }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "warmroute.metadata" (dict "root" . "component" "router" "name" $name "annotations" (mergeOverwrite $annotations $ingress.annotations)) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: [{{ quote $ingress.host }}]}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
{{- end }}
