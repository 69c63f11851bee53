{{- with .Values.modelCache }}
{{- if and .readOnly (not .existingClaim) }}
{{- fail "modelCache.readOnly needs modelCache.existingClaim" }}
{{- end }}
{{- if and .create (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "triptych.name" $ }}-models
  labels: {{- include "triptych.labels" $ | nindent 4 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
