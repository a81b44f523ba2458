{{- $name := include "warmroute.name" . }}
{{- $scaling := .Values.router.autoscaling }}
{{- if $scaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "warmroute.metadata" (dict "root" . "component" "router" "name" $name) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: ContainerResource
      containerResource:
        container: router
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.targetCpu }}}
  behavior:
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
