{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "triptych.name" $ }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      hosts: {{ list .host | compact | toJson }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- /* Not /metrics, which needs no API key, nor the playground, which would take the root of a shared host. */}}
          {{- range list "/v1" "/v2/rerank" "/rerank" "/score" "/tokenize" "/detokenize" "/health" "/version" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "triptych.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
