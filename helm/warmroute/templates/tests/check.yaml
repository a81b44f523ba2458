{{- $name := include "warmroute.name" . }}
{{- $router := .Values.router }}
{{- $scheme := include "warmroute.scheme" . }}
{{- $own := list }}
{{- $pooled := list }}
{{- range include "warmroute.models" . | fromYaml }}
  {{- if or .replicas (ne .autoscaling.mode "none") }}{{ $own = concat $own .servedNames }}{{ end }}
  {{- if .pooled }}{{ $pooled = concat $pooled .servedNames }}{{ end }}
{{- end }}
{{- $part := dict "root" . "component" "test" "name" (print $name "-test") "values" (pick $router "podSecurityContext" "nodeSelector" "tolerations") }}
{{- /* Kept after a run, since `helm test --logs` reads it then. */}}
{{- $_ := set $part "annotations" (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation") }}
apiVersion: v1
kind: Pod
{{ include "warmroute.metadata" $part }}
spec:
  restartPolicy: Never
  {{- include "warmroute.podSpec" $part | nindent 2 }}
  containers:
    - name: test
      {{- include "warmroute.image" (dict "root" . "image" $router.image) | nindent 6 }}
      command: [python, -c]
      args: {{- include "warmroute.args" (list (.Files.Get "files/check.py")) | nindent 8 }}
      env:
        - {name: ROUTER_URL, value: "{{ $scheme }}://{{ $name }}.{{ .Release.Namespace }}.svc:{{ $router.service.port }}"}
        - {name: ADMIN_URL, value: "{{ $scheme }}://{{ $name }}-admin.{{ .Release.Namespace }}.svc:8001"}
        {{- range $variable, $names := dict "OWN" $own "POOLED" $pooled "CHOSEN" .Values.test.models }}
        - {name: {{ $variable }}, value: {{ toJson $names | replace "$" "$$" | toJson }}}
        {{- end }}
        {{- include "warmroute.secretEnv" (dict "root" . "entries" (dict "API_KEYS" "apiKey" "ADMIN_TOKEN" "adminToken")) | trim | nindent 8 }}
      securityContext: {{- toYaml $router.securityContext | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 128Mi}
  {{- with $router.tls.existingSecret }}
      volumeMounts:
        - {name: tls, mountPath: /tls, readOnly: true}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote . }}
        items: [{key: tls.crt, path: tls.crt}]
  {{- end }}
