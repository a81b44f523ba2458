{{- $router := .Values.router }}
{{- $name := include "warmroute.name" . }}
{{- $part := dict "root" . "component" "router" "name" $name "values" $router }}
{{- $secrets := dict "root" . "entries" (dict
  "WARMROUTE_API_KEYS" "apiKey" "WARMROUTE_TENANTS" "tenants" "WARMROUTE_ADMIN_TOKEN" "adminToken"
  "WARMROUTE_SALT_SECRET" "saltSecret" "WARMROUTE_WORKER_API_KEY" "workerKey"
  "WARMROUTE_REDIS" "indexUrl" "HF_TOKEN" "hfToken") }}
{{- $_ := set $part "checksum" (print (include "warmroute.routerConfig" .) (include "warmroute.secretState" $secrets)) }}
{{- $watched := include "warmroute.discover" . | fromYamlArray | include "warmroute.namespaces" | fromYamlArray }}
{{- $_ := set $part "token" (not (empty $watched)) }}
{{- $host := include "warmroute.anyAddress" . }}
{{- $args := list "serve" "--config" "/config/config.yaml" "--host" $host "--port" "8000" "--admin-host" $host "--admin-port" "8001" }}
apiVersion: apps/v1
kind: Deployment
{{ include "warmroute.metadata" $part }}
spec:
  {{- if not $router.autoscaling.enabled }}
  replicas: {{ $router.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "warmroute.selector" $part | nindent 6 }}
  template:
    {{- include "warmroute.podMetadata" $part | nindent 4 }}
    spec:
      serviceAccountName: {{ include "warmroute.serviceAccount" . | quote }}
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" $router.drain }}
      {{- include "warmroute.podSpec" $part | nindent 6 }}
      {{- if include "warmroute.anyModel" (dict "root" . "field" "simulated") }}
      initContainers:
        # Simulated workers name this folder as their model, so the router looks for it there.
        - name: tokenizer
          {{- include "warmroute.image" (dict "root" . "image" $router.image) | nindent 10 }}
          command: [python, -m, warmroute_bench.worker, /tmp/simulated-model, --tokenizer-only]
          securityContext: {{- toYaml $router.securityContext | nindent 12 }}
          resources: {{- toYaml $router.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      {{- end }}
      containers:
        - name: router
          {{- include "warmroute.image" (dict "root" . "image" $router.image) | nindent 10 }}
          args: {{- include "warmroute.args" (concat $args $router.extraArgs) | nindent 12 }}
          env:
            {{- include "warmroute.secretEnv" $secrets | trim | nindent 12 }}
            {{- include "warmroute.env" (dict "defaults" (dict "HF_HOME" "/tmp/huggingface") "given" $router.env) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 8001}
          {{- include "warmroute.probes" (dict "probes" $router.probes "ready" "/ready" "scheme" (include "warmroute.scheme" . | upper)) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml $router.securityContext | nindent 12 }}
          resources: {{- toYaml $router.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $router.tls.existingSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- with $router.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
        {{- with $router.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $router.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- $_ := set $part "fewest" ($router.autoscaling.enabled | ternary $router.autoscaling.minReplicas $router.replicas) }}
{{- include "warmroute.disruptionBudget" $part }}
