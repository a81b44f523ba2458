{{- $name := include "warmroute.name" . }}
{{- $service := .Values.router.service }}
{{- $selector := include "warmroute.selector" (dict "root" . "component" "router") }}
apiVersion: v1
kind: Service
{{ include "warmroute.metadata" (dict "root" . "component" "router" "name" $name "annotations" $service.annotations) }}
spec:
  type: {{ $service.type }}
  ipFamilies: [{{ .Values.ipFamily }}]
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port }}, targetPort: http, appProtocol: {{ include "warmroute.scheme" . }}}
---
# Apart, so that a LoadBalancer does not publish it.
apiVersion: v1
kind: Service
{{ include "warmroute.metadata" (dict "root" . "component" "admin" "name" (print $name "-admin")) }}
spec:
  # The dashboard and the metrics are needed most while a router is not ready.
  publishNotReadyAddresses: true
  ipFamilies: [{{ .Values.ipFamily }}]
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: admin, port: 8001, targetPort: admin, appProtocol: {{ include "warmroute.scheme" . }}}
