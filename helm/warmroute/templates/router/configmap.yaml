apiVersion: v1
kind: ConfigMap
{{ include "warmroute.metadata" (dict "root" . "component" "router" "name" (include "warmroute.name" .)) }}
data:
  config.yaml: | {{- include "warmroute.routerConfig" . | nindent 4 }}
