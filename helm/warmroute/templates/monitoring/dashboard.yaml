{{- $values := .Values.monitoring.dashboard }}
{{- if $values.enabled }}
{{- $name := include "warmroute.name" . }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $has := dict "workers" .Values.models "pool" (include "warmroute.anyModel" (dict "root" . "field" "pooled")) }}
{{- $rows := include "warmroute.queries" (dict "root" . "file" "files/dashboard.yaml") | replace "WINDOW" "$__rate_interval" | fromYamlArray }}
{{- $panels := list }}
{{- $top := 0 }}
{{- range $row := $rows }}
{{- if or (not $row.needs) (get $has ($row.needs | default "")) }}
  {{- $panels = append $panels (dict "id" (add1 (len $panels)) "type" "row" "title" $row.title "gridPos" (dict "x" 0 "y" $top "w" 24 "h" 1)) }}
  {{- $type := $row.type | default "timeseries" }}
  {{- $size := eq $type "stat" | ternary 4 8 }}
  {{- $across := div 24 $size }}
  {{- range $number, $panel := $row.panels }}
    {{- $targets := list }}
    {{- range $legend, $query := $panel.queries }}
      {{- $targets = append $targets (dict "refId" (print "Q" (len $targets)) "expr" $query "legendFormat" $legend) }}
    {{- end }}
    {{- $place := dict "x" (mul $size (mod $number $across)) "y" (add $top 1 (mul $size (div $number $across))) "w" $size "h" $size }}
    {{- $field := dict "unit" ($panel.unit | default "short") "min" 0 "color" (dict "mode" "palette-classic") }}
    {{- $panels = append $panels (dict
      "id" (add1 (len $panels)) "type" $type "title" $panel.title "description" $panel.about "gridPos" $place
      "datasource" $source "targets" $targets "fieldConfig" (dict "defaults" $field "overrides" list)) }}
  {{- end }}
  {{- $top = add (last $panels).gridPos.y $size }}
{{- end }}
{{- end }}
{{- $dashboard := dict
  "uid" (print "warmroute-" (print .Release.Namespace "/" $name | sha256sum | trunc 12))
  "title" (printf "warmroute: %s in %s" .Release.Name .Release.Namespace)
  "tags" (list "warmroute" "vllm")
  "schemaVersion" 39
  "graphTooltip" 1
  "refresh" "30s"
  "time" (dict "from" "now-3h" "to" "now")
  "templating" (dict "list" (list (dict "name" "datasource" "label" "Prometheus" "type" "datasource" "query" "prometheus")))
  "panels" $panels }}
apiVersion: v1
kind: ConfigMap
{{ include "warmroute.metadata" (dict "root" . "component" "monitoring" "name" (print $name "-dashboard") "labels" $values.labels "annotations" $values.annotations) }}
data:
  # The sidecar writes every dashboard into one folder, under its key.
  {{ $name }}.{{ .Release.Namespace }}.json: {{ toJson $dashboard | toJson }}
{{- end }}
