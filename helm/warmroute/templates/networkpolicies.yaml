{{- /* An empty list of peers or ports allows all, so no rule may be written with one by accident. */}}
{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $name := include "warmroute.name" . }}
{{- $egress := $policy.egress }}
{{- $peer := dict }}
{{- range list "router" "worker" "index" "pool" "test" }}
  {{- $_ := set $peer . (include "warmroute.peer" (dict "root" $ "component" .) | fromJson) }}
{{- end }}

{{ include "warmroute.policyHead" (dict "root" . "component" "router" "name" $name "egress" $egress.enabled) }}
  ingress:
    - ports: [{port: 8000}]
      {{- with $policy.clients }}
      from: {{ append . $peer.test | toJson }}
      {{- end }}
    - ports: [{port: 8001}]
      from: {{ append $policy.monitoring $peer.test | toJson }}
  {{- if $egress.enabled }}
  {{- $anywhere := $egress.downloadPorts }}
  {{- if include "warmroute.discover" . | fromYamlArray | include "warmroute.namespaces" | fromYamlArray }}
    {{- $anywhere = concat $anywhere $egress.apiServerPorts }}
  {{- end }}
  {{- range concat .Values.router.workers .Values.router.discover }}
    {{- if not (hasPrefix "kubernetes" .) }}
      {{- $anywhere = append (concat $anywhere $egress.eventPorts) (include "warmroute.urlPort" .) }}
    {{- end }}
  {{- end }}
  {{- with .Values.router.settings.otlp_endpoint }}{{ $anywhere = append $anywhere (include "warmroute.urlPort" .) }}{{ end }}
  {{- if eq .Values.index.mode "existing" }}{{ $anywhere = concat $anywhere $egress.redisPorts }}{{ end }}
  egress:
    {{- include "warmroute.dnsRule" . | nindent 4 }}
    {{- if .Values.models }}
    - to: [{{ toJson $peer.worker }}]
    {{- end }}
    {{- if eq .Values.index.mode "single" }}
    - to: [{{ toJson $peer.index }}]
      ports: [{port: 6379}]
    {{- end }}
    {{- /* Only those workers know their own event ports. */}}
    {{- range include "warmroute.namespaces" .Values.router.discover | fromYamlArray }}
    - to: [{{ include "warmroute.namespacePeer" . }}]
    {{- end }}
    {{- with $anywhere }}
    - ports: {{ include "warmroute.ports" . }}
    {{- end }}
    {{- with $egress.extra }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- end }}

{{- range $key, $model := include "warmroute.models" . | fromYaml }}
{{- $ports := list 8000 }}
{{- range $first := include "warmroute.eventPorts" $ | fromYaml }}
  {{- range until (int $model.dataParallelSize) }}{{ $ports = append $ports (add $first .) }}{{ end }}
{{- end }}
{{ include "warmroute.policyHead" (dict "root" $ "component" "worker" "key" $key "name" $model.name "egress" $egress.enabled) }}
  ingress:
    - from: [{{ toJson $peer.router }}]
      {{- /* Over IPv6, vLLM chooses the event ports. */}}
      {{- if eq $.Values.ipFamily "IPv4" }}
      ports: {{ include "warmroute.ports" $ports }}
      {{- end }}
    {{- with $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: 8000}]
    {{- end }}
  {{- if $egress.enabled }}
  {{- $anywhere := $egress.downloadPorts }}
  egress:
    {{- include "warmroute.dnsRule" $ | nindent 4 }}
    {{- if and $model.pooled (eq $.Values.pool.mode "existing") }}
      {{- $anywhere = concat $anywhere $egress.redisPorts }}
    {{- else if $model.pooled }}
    - to: [{{ toJson $peer.pool }}]
      ports: [{port: 6379}]
    {{- end }}
    {{- with $anywhere }}
    - ports: {{ include "warmroute.ports" . }}
    {{- end }}
    {{- with $egress.extra }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- end }}
{{- end }}

{{- if eq .Values.index.mode "single" }}
{{ include "warmroute.policyHead" (dict "root" . "component" "index" "name" (print $name "-index") "egress" true) }}
  ingress:
    - from: [{{ toJson $peer.router }}]
      ports: [{port: 6379}]
{{- end }}

{{- if include "warmroute.runsPool" . }}
{{ include "warmroute.policyHead" (dict "root" . "component" "pool" "name" (print $name "-pool") "egress" true) }}
  ingress:
    - from: {{ prepend .Values.pool.clients $peer.worker | toJson }}
      ports: [{port: 6379}]
  {{- if eq .Values.pool.mode "cluster" }}
    # The Cluster's bus asks for no password.
    - from: [{{ toJson $peer.pool }}]
      ports: [{port: 6379}, {port: 16379}]
  egress:
    {{- include "warmroute.dnsRule" . | nindent 4 }}
    - to: [{{ toJson $peer.pool }}]
      ports: [{port: 6379}, {port: 16379}]
  {{- end }}
{{- end }}

{{- /* For namespaces that deny all traffic by default. */}}
{{ include "warmroute.policyHead" (dict "root" . "component" "test" "name" (print $name "-test") "egress" true) }}
  egress:
    {{- include "warmroute.dnsRule" . | nindent 4 }}
    - to: [{{ toJson $peer.router }}]
      ports: [{port: 8000}, {port: 8001}]

{{- $here := include "warmroute.namespacePeer" .Release.Namespace | fromJson }}
{{- $callers := list }}
{{- /* A peer without a namespace would mean the workers' own, there. */}}
{{- range prepend $policy.monitoring $peer.router }}
  {{- $callers = append $callers (or (hasKey . "namespaceSelector") (hasKey . "ipBlock") | ternary . (merge (deepCopy .) $here)) }}
{{- end }}
{{- range $number, $workers := $policy.existingWorkers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "warmroute.metadata" (dict "root" $ "component" "worker" "name" (printf "%s.%s.%d" $name $.Release.Namespace $number) "namespace" $workers.namespace) }}
spec:
  podSelector:
    matchLabels: {{ toJson $workers.matchLabels }}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ first $callers | toJson }}]
    # One engine may span several of these pods, or pass its cache between them.
    - from:
        - podSelector:
            matchLabels: {{ toJson $workers.matchLabels }}
    {{- with rest $callers }}
    - from: {{ toJson . }}
      ports: [{port: {{ $workers.port | default 8000 }}}]
    {{- end }}
{{- end }}
{{- end }}
