{{- range (include "triptych.workloads" . | fromYaml).all }}
{{- if and $.Values.networkPolicy.enabled (has .stage (list "encoder" "decoder")) }}
{{- $release := include "triptych.selector" $ | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .name }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- merge (dict) $release .labels | toYaml | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels: {{- merge (dict "app.kubernetes.io/component" "tokenizer") $release .labels | toYaml | nindent 14 }}
    {{- with $.Values.networkPolicy.scrapers }}
    - ports: [{port: 9090}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
