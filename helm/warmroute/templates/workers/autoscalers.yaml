{{- range $key, $model := include "warmroute.models" . | fromYaml }}
{{- $scaling := $model.autoscaling }}
{{- $metadata := include "warmroute.metadata" (dict "root" $ "component" "worker" "key" $key "name" $model.name) }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" $model.name }}
{{- /* The queue stays long while a new pod loads its model, so each step up gets time to show. */}}
{{- $behavior := dict
  "scaleUp" (dict "stabilizationWindowSeconds" 60 "policies" (list (dict "type" "Percent" "value" 50 "periodSeconds" 300)))
  "scaleDown" (dict "stabilizationWindowSeconds" $scaling.scaleDownSeconds "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" $scaling.scaleDownSeconds))) }}
{{- if eq $scaling.mode "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ $metadata }}
spec:
  scaleTargetRef: {{- toYaml $target | nindent 4 }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: {{ quote $scaling.targetWaiting }}}
  behavior: {{- toYaml $behavior | nindent 4 }}
{{- else if eq $scaling.mode "keda" }}
{{- $names := list }}
{{- range $model.servedNames }}{{ $names = append $names (regexQuoteMeta .) }}{{ end }}
{{- $inVllm := printf "sum(vllm:num_requests_waiting{namespace=%q, job=%q})" $.Release.Namespace $model.name }}
{{- /* Seconds of holding for each second are the mean number of requests held. */}}
{{- $inRouter := printf "sum(rate(warmroute_hold_seconds_sum{%s, gen_ai_request_model=~%q}[2m]))" (include "warmroute.routerSeries" $) (join "|" $names) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ $metadata }}
spec:
  scaleTargetRef: {{- toYaml $target | nindent 4 }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's own name for it can pass 63 characters.
      name: {{ $model.name }}
      behavior: {{- toYaml $behavior | nindent 8 }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote $scaling.prometheusUrl }}
        query: {{ printf "%s + (%s or vector(0))" $inVllm $inRouter | toJson }}
        threshold: {{ quote $scaling.targetWaiting }}
        # Missing metrics must not read as an empty queue.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
