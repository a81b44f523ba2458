{{- if not .Values.secrets.existingSecret }}
apiVersion: v1
kind: Secret
{{ include "warmroute.metadata" (dict "root" . "component" "secrets" "name" (include "warmroute.name" .)) }}
type: Opaque
data:
  {{- range $entry, $value := include "warmroute.secrets" . | fromJson }}
  {{ kebabcase $entry }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
