{{- range (include "triptych.workloads" . | fromYaml).all }}
{{- if hasKey .values "maxUnavailable" | and (not (kindIs "invalid" .values.maxUnavailable)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ .values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- merge (include "triptych.selector" $ | fromYaml) .labels | toYaml | nindent 6 }}
{{- end }}
{{- $name := .name }}
{{- with .values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ quote .metric }}}
        target: {type: AverageValue, averageValue: {{ quote .target }}}
{{- end }}
{{- end }}
{{- end }}
