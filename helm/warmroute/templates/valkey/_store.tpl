{{/* Takes a part, its values, its eviction lines, and the number of nodes. */}}
{{- define "warmroute.valkeyFiles" -}}
valkey.conf: |
  save ""
  maxmemory {{ include "warmroute.bytes" .values.maxMemory }}
  {{- range .eviction }}
  {{ . }}
  {{- end }}
  {{- if gt .nodes 1 }}
  cluster-enabled yes
  cluster-node-timeout 5000
  {{- end }}
  {{- range .values.extraConfig }}
  {{ . }}
  {{- end }}
valkey-start.sh: | {{- .root.Files.Get "files/valkey-start.sh" | trim | nindent 2 }}
{{- if gt .nodes 1 }}
valkey-cluster.sh: | {{- .root.Files.Get "files/valkey-cluster.sh" | trim | nindent 2 }}
{{- end }}
{{- end }}

{{/* Valkey needs room above maxmemory for fragments and replies. Takes a store's values. */}}
{{- define "warmroute.valkeyResources" -}}
{{- $resources := .resources | default dict | deepCopy -}}
{{- if not (or ($resources.requests).memory ($resources.limits).memory) -}}
  {{- $bytes := include "warmroute.bytes" .maxMemory -}}
  {{- $memory := dict "memory" (include "warmroute.mebibytes" (add $bytes (div $bytes 4) 268435456)) -}}
  {{- $_ := merge $resources (dict "requests" $memory "limits" $memory) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{/* One server, or a Cluster. Takes the same as warmroute.valkeyFiles. */}}
{{- define "warmroute.valkey" -}}
{{- $root := .root }}
{{- $valkey := $root.Values.valkey }}
{{- $name := printf "%s-%s" (include "warmroute.name" $root) .component }}
{{- $files := include "warmroute.valkeyFiles" . }}
{{- $secrets := dict "root" $root "entries" (dict "VALKEYCLI_AUTH" (print .component "Password")) }}
{{- $part := dict "root" $root "component" .component "name" $name "fewest" .nodes }}
{{- $_ := set $part "values" (merge (pick $valkey "podSecurityContext") .values) }}
{{- $_ := set $part "checksum" (print $files (include "warmroute.secretState" $secrets)) }}
{{- $selector := include "warmroute.selector" $part }}
apiVersion: v1
kind: ConfigMap
{{ include "warmroute.metadata" $part }}
data: {{- $files | nindent 2 }}
---
apiVersion: v1
kind: Service
{{ include "warmroute.metadata" $part }}
spec:
  ipFamilies: [{{ $root.Values.ipFamily }}]
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: v1
kind: Service
{{ include "warmroute.metadata" (merge (dict "name" (print $name "-nodes")) (pick $part "root" "component")) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ipFamilies: [{{ $root.Values.ipFamily }}]
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "warmroute.metadata" $part }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ .nodes }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    {{- include "warmroute.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "warmroute.podSpec" $part | nindent 6 }}
      containers:
        - name: valkey
          {{- include "warmroute.image" (dict "root" $root "image" $valkey.image) | nindent 10 }}
          command: [sh, /config/valkey-start.sh]
          workingDir: /data
          env:
            {{- include "warmroute.secretEnv" $secrets | trim | nindent 12 }}
            {{- if gt .nodes 1 }}
            - {name: CLUSTER_SIZE, value: {{ quote .nodes }}}
            - {name: CLUSTER_DOMAIN, value: {{ $name }}-nodes.{{ $root.Release.Namespace }}.svc}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
          ports:
            - {name: valkey, containerPort: 6379}
          # Not the Cluster's state: a resize could never replace its second node.
          readinessProbe:
            exec:
              command: [valkey-cli, -e, ping]
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [valkey-cli, -e, ping]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml $valkey.securityContext | nindent 12 }}
          resources: {{- include "warmroute.valkeyResources" .values | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: data
          emptyDir: {}
{{- if gt .nodes 1 }}{{ include "warmroute.disruptionBudget" $part }}{{ end }}
{{- end }}
