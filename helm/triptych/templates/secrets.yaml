{{- range $from := list "hubToken" "apiKey" }}
{{- with get $.Values $from }}
{{- if and .value (not .existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "triptych.name" $ }}-{{ kebabcase $from }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
data:
  {{ .key }}: {{ b64enc .value | quote }}
{{- end }}
{{- end }}
{{- end }}
