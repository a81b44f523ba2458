{{/* JSON: what the chart's Secret holds, by name in `secrets`. Empty with existingSecret. */}}
{{- define "warmroute.secrets" -}}
{{- /* Worked out once and kept, since a second run would draw other random values. */ -}}
{{- if not (hasKey .Values "resolvedSecrets") -}}
  {{- $given := .Values.secrets -}}
  {{- $name := include "warmroute.name" . -}}
  {{- $secrets := dict -}}
  {{- if not $given.existingSecret -}}
    {{- $stored := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
    {{- range list "apiKey" "adminToken" "saltSecret" "workerKey" "indexPassword" "poolPassword" -}}
      {{- $fresh := print (eq . "apiKey" | ternary "sk-" "") (randAlphaNum 40) -}}
      {{- $_ := set $secrets . (get $given . | default (get $stored (kebabcase .) | b64dec) | default $fresh) -}}
    {{- end -}}
    {{- range list "index" "pool" -}}
      {{- $password := get $secrets (print . "Password") | urlquery | replace "+" "%20" -}}
      {{- $own := printf "redis://:%s@%s-%s.%s.svc:6379" $password $name . $.Release.Namespace -}}
      {{- $_ := set $secrets (print . "Url") (get $given (print . "Url") | default $own) -}}
    {{- end -}}
    {{- with $given.hfToken }}{{ $_ := set $secrets "hfToken" . }}{{ end -}}
    {{- with $given.tenants }}{{ $_ := set $secrets "tenants" (toJson .) }}{{ end -}}
    {{- range keys $given.from }}{{ $_ := unset $secrets . }}{{ end -}}
  {{- end -}}
  {{- $_ := set .Values "resolvedSecrets" $secrets -}}
{{- end -}}
{{- toJson .Values.resolvedSecrets -}}
{{- end }}

{{/* JSON: the Secret and key that hold an entry. Takes root and the entry's name. */}}
{{- define "warmroute.secretRef" -}}
{{- $secrets := .root.Values.secrets -}}
{{- $own := dict "name" ($secrets.existingSecret | default (include "warmroute.name" .root)) "key" (kebabcase .entry) -}}
{{- if has .entry (list "hfToken" "tenants") }}{{ $_ := set $own "optional" true }}{{ end -}}
{{- get $secrets.from .entry | default $own | toJson -}}
{{- end }}

{{/* Items of `env`. Takes root, and entries, a dict from variable to entry. */}}
{{- define "warmroute.secretEnv" -}}
{{- range $variable, $entry := .entries }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {{ include "warmroute.secretRef" (dict "root" $.root "entry" $entry) }}
{{- end }}
{{- end }}

{{/* Text for a checksum, which changes with those entries and no others. */}}
{{- define "warmroute.secretState" -}}
{{- $secrets := include "warmroute.secrets" .root | fromJson -}}
{{- range .entries }}{{ get $secrets . | toJson }}{{ end -}}
{{- end }}
