{{- /* Combinations that the schema cannot refuse. Each message begins with the key to change. */}}
{{- $problems := list }}
{{- $router := .Values.router }}
{{- $secrets := .Values.secrets }}

{{- if not $router.image.repository }}
  {{- $problems = append $problems "router.image.repository: no image is published, so name your own: docker build -f deploy/Dockerfile -t REGISTRY/warmroute:0.1.0 ." }}
{{- end }}
{{- if not (or .Values.models $router.discover $router.workers) }}
  {{- $problems = append $problems "models: name a model, as in --set models.main.model=Qwen/Qwen3-8B, or your own workers in router.discover or router.workers" }}
{{- end }}
{{- range $setting, $key := dict
  "workers" "router.workers" "discover" "router.discover" "host" "ipFamily" "admin_host" "ipFamily"
  "port" "router.service.port" "admin_port" "the Service's port 8001" "redis" "secrets.indexUrl"
  "api_keys" "secrets.apiKey" "tenants" "secrets.tenants" "admin_token" "secrets.adminToken"
  "salt_secret" "secrets.saltSecret" "worker_api_key" "secrets.workerKey"
  "tls_cert" "router.tls.existingSecret" "tls_key" "router.tls.existingSecret"
  "shutdown_delay" "router.drain.delaySeconds" "shutdown_timeout" "router.drain.seconds" }}
  {{- if hasKey $router.settings $setting }}
    {{- $problems = append $problems (printf "router.settings.%s: the chart sets this; use %s" $setting $key) }}
  {{- end }}
{{- end }}
{{- range $router.extraArgs }}
  {{- if regexMatch "^--(redis|config|(admin-)?(host|port)|worker|discover)(=|$)" . }}
    {{- $problems = append $problems (printf "router.extraArgs: the chart sets %s" (splitList "=" . | first)) }}
  {{- end }}
{{- end }}
{{- with $router.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    {{- $problems = append $problems "router.autoscaling.minReplicas: is above maxReplicas" }}
  {{- end }}
  {{- if and .enabled (not (or (($router.resources).requests).cpu (($router.resources).limits).cpu)) }}
    {{- $problems = append $problems "router.resources.requests.cpu: router.autoscaling needs it" }}
  {{- end }}
{{- end }}

{{- $plainEnv := dict "router.env" $router.env }}
{{- range $key, $model := include "warmroute.models" . | fromYaml }}
  {{- $at := print "models." $key }}
  {{- $_ := set $plainEnv (print $at ".env") $model.env }}
  {{- if not $model.model }}
    {{- $problems = append $problems (print $at ".model: give a Hugging Face id or a folder") }}
  {{- end }}
  {{- if not (or $model.simulated $model.image.repository) }}
    {{- $problems = append $problems "worker.image.repository: no image is published, so name your own: docker build -f deploy/Dockerfile.vllm -t REGISTRY/warmroute-vllm:0.1.0 ." }}
  {{- end }}
  {{- if and $model.pooled (regexMatch "(^|/)vllm/vllm(-openai.*)?$" $model.image.repository) }}
    {{- $problems = append $problems (print $at ".image.repository: vLLM's own image lacks the pool's plug-in; build deploy/Dockerfile.vllm, or set pool.mode=none") }}
  {{- end }}
  {{- if and $model.simulated (gt (int $model.dataParallelSize) 1) }}
    {{- $problems = append $problems (print $at ".dataParallelSize: a simulated worker has one engine") }}
  {{- end }}
  {{- if hasKey $model.pool.options "url" }}
    {{- $problems = append $problems (print $at ".pool.options.url: vLLM logs its flags; use secrets.poolUrl") }}
  {{- end }}
  {{- $owned := dict
    "--host" "ipFamily" "--port" "the chart's port" "--api-key" "secrets.workerKey" "--hf-token" "secrets.hfToken"
    "--served-model-name" "servedNames" "--shutdown-timeout" "drain.seconds" "--kv-events-config" "the chart's events"
    "--tensor-parallel-size" "tensorParallelSize" "-tp" "tensorParallelSize"
    "--data-parallel-size" "dataParallelSize" "-dp" "dataParallelSize" }}
  {{- if $model.pooled }}{{ $_ := set $owned "--kv-transfer-config" "pool.options, or pool.enabled=false" }}{{ end }}
  {{- range $model.extraArgs }}
    {{- $flag := toString . | regexFind "^-[-\\w]+" | replace "_" "-" }}
    {{- with get $owned $flag }}
      {{- $problems = append $problems (printf "%s.extraArgs: the chart sets %s; use %s" $at $flag .) }}
    {{- else }}{{ if regexMatch "^--[-\\w.]+ " (toString .) }}
      {{- $problems = append $problems (printf "%s.extraArgs: each item is one word, so write %s=VALUE" $at $flag) }}
    {{- end }}{{ end }}
  {{- end }}
  {{- with (($model.resources).limits).memory }}
    {{- if and (not $model.simulated) (le (include "warmroute.bytes" . | int64) (int64 $model.shmBytes)) }}
      {{- $problems = append $problems (printf "%s.resources.limits.memory: must be above the %s of sharedMemory and pool.hostCache" $at (include "warmroute.mebibytes" $model.shmBytes)) }}
    {{- end }}
  {{- end }}
  {{- if gt (int $model.drain.seconds) (int $router.drain.seconds) }}
    {{- $problems = append $problems (printf "router.drain.seconds: must be at least %s.drain.seconds, or routers would cut streams that workers may finish" $at) }}
  {{- end }}
  {{- with $model.autoscaling }}
    {{- if and (ne .mode "none") (gt (int .minReplicas) (int .maxReplicas)) }}
      {{- $problems = append $problems (print $at ".autoscaling.minReplicas: is above maxReplicas") }}
    {{- end }}
    {{- if and (eq .mode "keda") (not .prometheusUrl) }}
      {{- $problems = append $problems (print $at ".autoscaling.prometheusUrl: keda needs it") }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $at, $env := $plainEnv }}
  {{- range $env }}
    {{- if regexMatch "^(HF_TOKEN|VLLM_API_KEY|WARMROUTE_(API_KEYS|TENANTS|ADMIN_TOKEN|SALT_SECRET|WORKER_API_KEY|REDIS|POOL_URL))$" (toString .name) }}
      {{- $problems = append $problems (printf "%s: the chart sets %s; use secrets or secrets.from" $at .name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $store := list "index" "pool" }}
  {{- $values := get $.Values $store }}
  {{- $url := print $store "Url" }}
  {{- $given := or (get $secrets $url) (get $secrets.from $url) }}
  {{- if and (eq $values.mode "existing") (not (or $given $secrets.existingSecret)) }}
    {{- $problems = append $problems (printf "secrets.%s: %s.mode=existing needs it, or secrets.from.%s" $url $store $url) }}
  {{- else if and $given (ne $values.mode "existing") }}
    {{- $problems = append $problems (printf "%s.mode: must be existing, since %s is given" $store $url) }}
  {{- end }}
  {{- with (($values.resources).limits).memory }}
    {{- if le (include "warmroute.bytes" . | int64) (include "warmroute.bytes" $values.maxMemory | int64) }}
      {{- $problems = append $problems (printf "%s.resources.limits.memory: must be above %s.maxMemory" $store $store) }}
    {{- end }}
  {{- end }}
  {{- range $values.extraConfig }}
    {{- with lower . | trim | regexFind "^(requirepass|masterauth|primaryauth|user|port|maxmemory|cluster-enabled)\\s" }}
      {{- $problems = append $problems (printf "%s.extraConfig: the chart sets the port, memory, Cluster and passwords, so leave out %s" $store (trim .)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $secrets.indexUrl (eq $secrets.indexUrl $secrets.poolUrl) }}
  {{- $problems = append $problems "secrets.poolUrl: the pool needs a server apart from the index, which it would crowd out" }}
{{- end }}
{{- range $entry, $value := omit $secrets "existingSecret" "from" }}
  {{- if and $value (or $secrets.existingSecret (hasKey $secrets.from $entry)) }}
    {{- $problems = append $problems (printf "secrets.%s: would be ignored, since secrets.existingSecret or secrets.from names a Secret for it" $entry) }}
  {{- end }}
{{- end }}

{{- with $secrets.existingSecret }}
  {{- $annotations := ((lookup "v1" "Secret" $.Release.Namespace .).metadata).annotations | default dict }}
  {{- if eq (get $annotations "meta.helm.sh/release-name") $.Release.Name }}
    {{- $problems = append $problems "secrets.existingSecret: that is this release's own Secret, which the upgrade would delete; copy it under another name" }}
  {{- end }}
{{- end }}

{{- /* A router that is given no key serves anyone. */}}
{{- $apiKey := get (include "warmroute.secrets" . | fromJson) "apiKey" }}
{{- $found := ne $apiKey "" }}
{{- $source := include "warmroute.secretRef" (dict "root" . "entry" "apiKey") | fromJson }}
{{- if not $found }}
  {{- $stored := (lookup "v1" "Secret" .Release.Namespace $source.name).data | default dict }}
  {{- $found = hasKey $stored $source.key }}
  {{- $apiKey = get $stored $source.key | b64dec }}
{{- end }}
{{- if and $found (regexMatch "^[\\s,]*$" $apiKey) }}
  {{- $problems = append $problems (printf "secrets.apiKey: %s in the Secret %s holds no key, so anyone could send requests" $source.key $source.name) }}
{{- end }}

{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) }}
  {{- $problems = append $problems "serviceAccount.name: needed when serviceAccount.create is false" }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
  {{- $problems = append $problems "ingress.host: an Ingress needs it" }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  {{- $problems = append $problems "httpRoute.parentRefs: name a Gateway" }}
{{- end }}
{{- with .Values.monitoring.serviceMonitor }}
  {{- if and .enabled $.Values.networkPolicy.enabled (not $.Values.networkPolicy.monitoring) }}
    {{- $problems = append $problems "networkPolicy.monitoring: name Prometheus's pods, or the policies would block its scrapes" }}
  {{- end }}
  {{- if and .enabled $router.tls.existingSecret (not .tlsConfig) }}
    {{- $problems = append $problems "monitoring.serviceMonitor.tlsConfig: needed with router.tls" }}
  {{- end }}
{{- end }}

{{- with $problems }}{{ uniq . | join "\n" | print "\n" | fail }}{{ end }}
