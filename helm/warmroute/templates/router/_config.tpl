{{- define "warmroute.routerConfig" -}}
{{- $router := .Values.router -}}
{{- $config := deepCopy $router.settings -}}
{{- /* In place of a preStop sleep, which would leave balancers' kept-alive connections open. */ -}}
{{- $_ := set $config "shutdown_delay" $router.drain.delaySeconds -}}
{{- $_ := set $config "shutdown_timeout" $router.drain.seconds -}}
{{- with include "warmroute.discover" . | fromYamlArray }}{{ $_ := set $config "discover" . }}{{ end -}}
{{- with $router.workers }}{{ $_ := set $config "workers" . }}{{ end -}}
{{- if $router.tls.existingSecret -}}
  {{- $_ := merge $config (dict "tls_cert" "/tls/tls.crt" "tls_key" "/tls/tls.key") -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}
