{{- $name := include "triptych.name" . }}
{{- if .Values.prometheusRule.enabled }}
{{- $selector := printf "namespace=\"%s\",pod=~\"%s-.*\"" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge (include "triptych.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "SELECTOR" $selector | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (include "triptych.labels" . | fromYaml) .Values.grafanaDashboard.labels | toYaml | nindent 4 }}
data:
  triptych.json: {{ .Files.Get "files/grafana-dashboard.json" | quote }}
{{- end }}
