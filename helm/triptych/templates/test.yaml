{{- $name := include "triptych.name" . }}
{{- $gateway := mergeOverwrite (deepCopy .Values.workload) (deepCopy .Values.gateway) }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels: {{- include "triptych.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  nodeSelector: {{ toJson $gateway.nodeSelector }}
  tolerations: {{ toJson $gateway.tolerations }}
  containers:
    - name: test
      {{- include "triptych.image" (dict "root" . "image" dict) | nindent 6 }}
      resources: {{ toJson $gateway.resources }}
      command: [python, -c, {{ .Files.Get "files/smoke.py" | quote }}]
      args:
        - http://{{ $name }}:{{ int .Values.service.port }}
        {{- range .Values.models }}
        - {{ $name }}-{{ .name }}-grpc:50051
        {{- end }}
      {{- with include "triptych.secretVariable" (dict "root" . "name" "TRIPTYCH_API_KEY" "from" "apiKey") }}
      env: {{- indent 8 . }}
      {{- end }}
