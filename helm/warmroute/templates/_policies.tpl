{{/* JSON: a peer that is one component of this release. Takes root and component. */}}
{{- define "warmroute.peer" -}}
{{- dict "podSelector" (dict "matchLabels" (include "warmroute.selector" . | fromYaml)) | toJson -}}
{{- end }}

{{/* JSON: a peer that is a whole namespace. */}}
{{- define "warmroute.namespacePeer" -}}
{{- dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .)) | toJson -}}
{{- end }}

{{/* JSON: TCP ports, from a list of numbers. */}}
{{- define "warmroute.ports" -}}
{{- $ports := list -}}
{{- range . }}{{ $ports = append $ports (dict "port" (int .)) }}{{ end -}}
{{- uniq $ports | toJson -}}
{{- end }}

{{- define "warmroute.urlPort" -}}
{{- $url := urlParse . -}}
{{- regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary 443 80) -}}
{{- end }}

{{/* The egress rule for DNS. It names no peer, since a node-local cache is not a pod. */}}
{{- define "warmroute.dnsRule" -}}
- ports:
  {{- range .Values.networkPolicy.egress.dnsPorts }}
    - {port: {{ int . }}, protocol: UDP}
    - {port: {{ int . }}, protocol: TCP}
  {{- end }}
{{- end }}

{{/* Takes a part and name, and egress, whether to limit that too. */}}
{{- define "warmroute.policyHead" -}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "warmroute.metadata" . }}
spec:
  podSelector:
    matchLabels: {{- include "warmroute.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
{{- end }}
