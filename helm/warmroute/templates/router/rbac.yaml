{{- $account := include "warmroute.serviceAccount" . }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
{{ include "warmroute.metadata" (dict "root" . "component" "router" "name" $account "annotations" .Values.serviceAccount.annotations) }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.rbac.create }}
{{- range $namespace := include "warmroute.discover" . | fromYamlArray | include "warmroute.namespaces" | fromYamlArray }}
{{- /* Releases of one name in two namespaces may watch the same third. */}}
{{- $name := print (include "warmroute.name" $) (eq $namespace $.Release.Namespace | ternary "" (print "." $.Release.Namespace)) }}
{{- $metadata := include "warmroute.metadata" (dict "root" $ "component" "router" "name" $name "namespace" $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ $metadata }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
