{{- range (include "triptych.workloads" . | fromYaml).all }}
{{- $selector := merge (include "triptych.selector" $ | fromYaml) .labels }}
---
# This headless Service lists every pod, ready or not: clients check health themselves, and may still need a draining pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  labels:
    {{- include "triptych.labels" $ | nindent 4 }}
    triptych/metrics: "true"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
    {{- if ne .stage "gateway" }}
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- end }}
{{- if eq .stage "gateway" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "triptych.name" $ }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
  annotations: {{- toYaml $.Values.service.annotations | nindent 4 }}
spec:
  type: {{ $.Values.service.type }}
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ int $.Values.service.port }}, targetPort: http}
{{- else if has .stage (list "tokenizer" "pod") }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .prefix }}-grpc
  labels: {{- include "triptych.labels" $ | nindent 4 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{- end }}
{{- end }}
