{{- range $from := list "hubToken" "apiKey" }}
{{- with get $.Values $from }}
{{- if and (eq $from "apiKey") .value (not (trim .value)) }}
{{- fail "apiKey.value is blank; give a key, or leave it empty to serve everyone" }}
{{- end }}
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
