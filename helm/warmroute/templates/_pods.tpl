{{/* A quantity such as 1.5Gi, in bytes. */}}
{{- define "warmroute.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) | int64 -}}
{{- end }}

{{- define "warmroute.mebibytes" -}}
{{- div (add . 1048575) 1048576 }}Mi
{{- end }}

{{/* A list of arguments. Doubling $ stops the kubelet from expanding $(NAME), which may be a secret. */}}
{{- define "warmroute.args" -}}
{{- $words := list -}}
{{- range . -}}
  {{- $words = append $words (ternary . (toJson .) (kindIs "string" .) | replace "$" "$$") -}}
{{- end -}}
{{- toYaml $words -}}
{{- end }}

{{/* Items of `env`: given, and those of defaults, a dict, that it lacks. The API refuses a name twice. */}}
{{- define "warmroute.env" -}}
{{- $defaults := .defaults -}}
{{- range .given }}{{ $defaults = omit $defaults .name }}{{ end -}}
{{- $env := list -}}
{{- range $name, $value := $defaults -}}
  {{- $env = append $env (dict "name" $name (kindIs "string" $value | ternary "value" "valueFrom") $value) -}}
{{- end -}}
{{- concat $env .given | toYaml -}}
{{- end }}

{{- define "warmroute.anyAddress" -}}
{{- eq .Values.ipFamily "IPv6" | ternary "::" "0.0.0.0" -}}
{{- end }}

{{/* Takes root and image. */}}
{{- define "warmroute.image" -}}
{{- $version := .image.digest | empty | ternary (print ":" (.image.tag | default .root.Chart.AppVersion)) (print "@" .image.digest) -}}
image: {{ print .image.repository $version | quote }}
imagePullPolicy: {{ .image.pullPolicy }}
{{- end }}

{{/* Takes a part, its values, and a checksum of whatever it reads only at start. */}}
{{- define "warmroute.podMetadata" -}}
metadata:
  labels: {{- include "warmroute.labels" (merge (dict "pod" true "labels" .values.podLabels) (pick . "root" "component" "key")) | nindent 4 }}
  annotations: {{- merge (dict "checksum/config" (sha256sum .checksum)) .values.podAnnotations | toYaml | nindent 4 }}
{{- end }}

{{/* Takes a part and its values. */}}
{{- define "warmroute.podSpec" -}}
# A Service named warmroute or vllm would set WARMROUTE_PORT or VLLM_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: {{ .token | default false }}
securityContext: {{- toYaml .values.podSecurityContext | nindent 2 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := pick .values "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" "serviceAccountName" "schedulerName" "initContainers" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- $own := dict "labelSelector" (dict "matchLabels" (include "warmroute.selector" . | fromYaml)) }}
{{- with .values.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  - {{ hasKey . "labelSelector" | ternary . (merge (deepCopy .) $own) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the timings in probes, the readiness path, and a scheme. */}}
{{- define "warmroute.probes" -}}
{{- $probes := dict -}}
{{- range $kind, $path := dict "startup" "/health" "readiness" .ready "liveness" "/health" -}}
  {{- $check := dict "httpGet" (dict "path" $path "port" "http" "scheme" $.scheme) -}}
  {{- $_ := set $probes (print $kind "Probe") (mergeOverwrite $check (get $.probes $kind)) -}}
{{- end -}}
{{- toYaml $probes -}}
{{- end }}

{{/* Takes drain. The last 15 seconds are for the process to end. */}}
{{- define "warmroute.graceSeconds" -}}
{{- add .delaySeconds .seconds 15 -}}
{{- end }}

{{/* Takes a part, name, its values, and the fewest replicas that it runs. */}}
{{- define "warmroute.disruptionBudget" -}}
{{- if and .values.disruptionBudget.enabled (gt (int .fewest) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "warmroute.metadata" . }}
spec:
  maxUnavailable: {{ toJson .values.disruptionBudget.maxUnavailable }}
  # A pod that never gets ready must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "warmroute.selector" . | nindent 6 }}
{{- end }}
{{- end }}
