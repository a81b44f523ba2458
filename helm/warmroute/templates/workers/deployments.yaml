{{- /* USER is for clusters that assign a user id which the image does not know. */}}
{{- $env := dict
  "HOME" "/tmp" "USER" "vllm" "HF_HOME" "/cache/huggingface" "VLLM_CACHE_ROOT" "/cache/vllm" "VLLM_NO_USAGE_STATS" "1" }}
{{- if eq .Values.ipFamily "IPv6" }}
  {{- $_ := set $env "VLLM_HOST_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP")) }}
{{- end }}
{{- range $key, $model := include "warmroute.models" . | fromYaml }}
{{- $part := dict "root" $ "component" "worker" "key" $key "name" $model.name "values" $model }}
{{- $secrets := dict "root" $ "entries" (dict "VLLM_API_KEY" "workerKey" "HF_TOKEN" "hfToken") }}
{{- if $model.pooled }}{{ $_ := set $secrets.entries "WARMROUTE_POOL_URL" "poolUrl" }}{{ end }}
{{- $_ := set $part "checksum" (include "warmroute.secretState" $secrets) }}
{{- $scaled := ne $model.autoscaling.mode "none" }}
{{- $startup := $model.probes.startup }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "warmroute.metadata" $part }}
spec:
  {{- if not $scaled }}
  replicas: {{ $model.replicas }}
  {{- end }}
  # The startup probe's allowance, and time to find a node and pull the image.
  progressDeadlineSeconds: {{ add (mul ($startup.periodSeconds | default 10) $startup.failureThreshold) 1800 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $model.surge | ternary 1 0 }}
      maxUnavailable: {{ $model.surge | ternary 0 1 }}
  selector:
    matchLabels: {{- include "warmroute.selector" $part | nindent 6 }}
  template:
    {{- include "warmroute.podMetadata" $part | nindent 4 }}
    spec:
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" $model.drain }}
      {{- include "warmroute.podSpec" $part | nindent 6 }}
      containers:
        - name: vllm
          {{- include "warmroute.image" (dict "root" $ "image" ($model.simulated | ternary $.Values.router.image $model.image)) | nindent 10 }}
          {{- include ($model.simulated | ternary "warmroute.simulatedCommand" "warmroute.vllmCommand") $part | nindent 10 }}
          env:
            {{- include "warmroute.secretEnv" $secrets | trim | nindent 12 }}
            {{- include "warmroute.env" (dict "defaults" $env "given" $model.env) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          {{- include "warmroute.probes" (dict "probes" $model.probes "ready" "/health" "scheme" "HTTP") | nindent 10 }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $model.drain.delaySeconds }}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml $model.securityContext | nindent 12 }}
          resources: {{- include "warmroute.workerResources" $model | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- with $model.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: cache
          {{- $model.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ include "warmroute.mebibytes" $model.shmBytes }}}
        - name: tmp
          emptyDir: {}
        {{- with $model.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
# Only for its EndpointSlices: the router calls each pod by its address.
apiVersion: v1
kind: Service
{{ include "warmroute.metadata" $part }}
spec:
  clusterIP: None
  ipFamilies: [{{ $.Values.ipFamily }}]
  selector: {{- include "warmroute.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- $_ := set $part "fewest" ($scaled | ternary $model.autoscaling.minReplicas $model.replicas) }}
{{- include "warmroute.disruptionBudget" $part }}
{{- end }}
