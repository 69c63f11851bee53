{{- range (include "triptych.workloads" . | fromYaml).all }}
{{- $v := .values }}
{{- $hasHttp := has .stage (list "gateway" "pod") }}
{{- $isGateway := eq .stage "gateway" }}
{{- $isPublic := not (has .stage (list "encoder" "decoder")) }}
{{- $cache := $.Values.modelCache }}
{{- $keepsKernelsWithModels := and (or $cache.existingClaim $cache.create) (not $cache.readOnly) (not $.Values.kernelCache) }}
{{- $computes := has .stage (list "encoder" "decoder" "pod") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  labels:
    {{- include "triptych.labels" $ | nindent 4 }}
    {{- toYaml .labels | nindent 4 }}
spec:
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ int $v.replicas }}
  {{- end }}
  minReadySeconds: {{ int $v.minReadySeconds }}
  progressDeadlineSeconds: {{ add $v.startupTimeout $v.minReadySeconds 60 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "triptych.selector" $ | nindent 6 }}
      {{- toYaml .labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "triptych.labels" $ | nindent 8 }}
        {{- toYaml (merge (deepCopy .labels) $v.podLabels) | nindent 8 }}
      annotations:
        {{- $secrets := print (ternary $.Values.apiKey.value "" $isPublic) (ternary "" $.Values.hubToken.value $isGateway) }}
        {{- /* The checksum restarts a pod when a secret changes. It uses scrypt, because more people can read pods than Secrets. */}}
        {{- $checksum := and $secrets (derivePassword 1 "basic" $secrets $.Release.Namespace .name) }}
        {{- $scraping := dict "prometheus.io/scrape" "true" "prometheus.io/port" (ternary "8001" "9090" $hasHttp) }}
        {{- toYaml (merge (dict "checksum/secrets" $checksum) $v.podAnnotations $scraping) | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $.Values.drainTimeout 20 }}
      securityContext: {{- toYaml $.Values.podSecurityContext | nindent 8 }}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
      {{- with get $v $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ .stage }}
          {{- include "triptych.image" (dict "root" $ "image" $v.image) | nindent 10 }}
          command: [triptych]
          args:
            {{- toYaml .args | nindent 12 }}
            - --host=0.0.0.0
            - {{ ternary "--health-port=8001" "--metrics-port=9090" $hasHttp }}
            - --drain-timeout={{ int $.Values.drainTimeout }}
            {{- if and $computes (or $v.gpus (dig "limits" $.Values.gpuResource 0 $v.resources)) (ne (toString .settings.device) "cpu") }}
            {{- /* With `auto`, a pod whose GPU is unusable would serve on its CPU. */}}
            - --device=cuda
            {{- end }}
            {{- range $v.extraArgs }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            - {name: HF_HOME, value: /models}
            - {name: XDG_CACHE_HOME, value: /cache}
            {{- if $cache.readOnly }}
            - {name: HF_HUB_OFFLINE, value: "1"}
            {{- end }}
            {{- if $isPublic }}
            {{- include "triptych.secretVariable" (dict "root" $ "name" "TRIPTYCH_API_KEY" "from" "apiKey") | indent 12 }}
            {{- end }}
            {{- if not $isGateway }}
            {{- include "triptych.secretVariable" (dict "root" $ "name" "HF_TOKEN" "from" "hubToken") | indent 12 }}
            {{- end }}
            {{- if and $computes (not (dig "limits" "cpu" "" $v.resources)) (not .settings.threads) }}
            {{- /* With no CPU limit, a process would start a thread for every core of its node. */}}
            {{- $request := dig "requests" "cpu" 0 $v.resources | toString }}
            {{- $cores := hasSuffix "m" $request | ternary (divf (trimSuffix "m" $request) 1000) $request | ceil }}
            - {name: TRIPTYCH_THREADS, value: {{ max 2 $cores | quote }}}
            {{- end }}
            {{- range $name, $value := .settings }}
            {{- if not (kindIs "invalid" $value) }}
            - name: TRIPTYCH_{{ replace "-" "_" $name | upper }}
              {{- if kindIs "slice" $value }}
              value: {{ join " " $value | quote }}
              {{- else }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
              {{- end }}
            {{- end }}
            {{- end }}
            {{- with $v.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ ternary 8001 9090 $hasHttp }}}
            {{- if $hasHttp }}
            - {name: http, containerPort: 8000}
            {{- end }}
            {{- if not $isGateway }}
            - {name: grpc, containerPort: 50051}
            {{- end }}
          {{- $alive := dict "grpc" (dict "port" 50051 "service" "liveness") }}
          {{- $ready := dict "grpc" (dict "port" 50051) }}
          {{- if not $isPublic }}
          {{- /* A pod is ready once a tokenizer uses it, so a rollout keeps the old pods until new pods of every stage can serve. */}}
          {{- $ready = dict "grpc" (dict "port" 50051 "service" "in-use") }}
          {{- else if $isGateway }}
          {{- /* The probes use /metrics, because /health fails for all models while any one of them is down. */}}
          {{- $alive = dict "httpGet" (dict "port" 8001 "path" "/metrics") }}
          {{- $ready = $alive }}
          {{- end }}
          startupProbe: {{- merge (dict "periodSeconds" 2 "timeoutSeconds" 2 "failureThreshold" (div (add $v.startupTimeout 1) 2)) $alive | toYaml | nindent 12 }}
          readinessProbe: {{- merge (dict "periodSeconds" 3 "timeoutSeconds" 3 "failureThreshold" 2) $ready | toYaml | nindent 12 }}
          livenessProbe: {{- merge (dict "periodSeconds" 10 "timeoutSeconds" 5 "failureThreshold" 6) $alive | toYaml | nindent 12 }}
          {{- if $isPublic }}
          # A Service keeps routing new connections to a terminating pod for a moment.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          {{- $resources := deepCopy $v.resources }}
          {{- if $v.gpus }}
          {{- $resources = merge $resources (dict "limits" (dict $.Values.gpuResource (int $v.gpus))) }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if not $isGateway }}
            {{- if $keepsKernelsWithModels }}
            - {name: models, mountPath: /cache, subPath: kernel-cache}
            {{- else }}
            - {name: cache, mountPath: /cache}
            {{- end }}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: {{ $cache.readOnly }}}
            {{- end }}
            {{- with $v.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- with $v.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if not $isGateway }}
        {{- if not $keepsKernelsWithModels }}
        - {{ merge (dict "name" "cache") (default (dict "emptyDir" dict) $.Values.kernelCache) | toJson }}
        {{- end }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $.Values.sharedMemory }}}}
        - name: models
          {{- if or $cache.existingClaim $cache.create }}
          persistentVolumeClaim:
            claimName: {{ default (printf "%s-models" (include "triptych.name" $)) $cache.existingClaim }}
            readOnly: {{ $cache.readOnly }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
{{- end }}
