{{- define "triptych.name" -}}
{{- $name := ternary .Release.Name (printf "%s-triptych" .Release.Name) (contains "triptych" .Release.Name) -}}
{{- $name = regexReplaceAll "^([0-9])" $name "r${1}" -}}
{{- /* Long names are shortened, so that the name plus a model's and a stage's fits a DNS label. */ -}}
{{- if gt (len $name) 26 -}}
{{- $name = printf "%s-%s" (trunc 19 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- replace "." "-" $name -}}
{{- end -}}

{{- define "triptych.selector" -}}
app.kubernetes.io/name: triptych
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{- define "triptych.labels" -}}
{{ include "triptych.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "triptych.image" -}}
{{- $image := mergeOverwrite (deepCopy .root.Values.image) .image -}}
image: {{ printf "%s:%v" $image.repository (default .root.Chart.AppVersion $image.tag) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end -}}

{{- /* Renders the env entry `.name` from the Secret that the value `.from` configures, or nothing if it configures none. */ -}}
{{- define "triptych.secretVariable" -}}
{{- $secret := get .root.Values .from -}}
{{- if or $secret.value $secret.existingSecret }}
- name: {{ .name }}
  valueFrom:
    secretKeyRef:
      name: {{ default (printf "%s-%s" (include "triptych.name" .root) (kebabcase .from)) $secret.existingSecret }}
      key: {{ $secret.key }}
{{- end }}
{{- end -}}

{{- /* Renders a YAML list, under the key `all`, with one entry for each Deployment. The other templates loop over it. */ -}}
{{- define "triptych.workloads" -}}
{{- $root := . -}}
{{- $name := include "triptych.name" . -}}
{{- $all := list -}}
{{- $gatewayArgs := list "gateway" -}}
{{- $seen := dict -}}
{{- $served := dict -}}
{{- range $model := .Values.models -}}
  {{- if hasKey $seen $model.name -}}{{- fail (printf "two models have the name %s" $model.name) -}}{{- end -}}
  {{- $_ := set $seen $model.name true -}}
  {{- range default (list $model.model) $model.servedModelNames -}}
    {{- if hasKey $served . -}}{{- fail (printf "two models are served as %s; give them servedModelNames" .) -}}{{- end -}}
    {{- $_ := set $served . true -}}
  {{- end -}}
  {{- $prefix := printf "%s-%s" $name $model.name -}}
  {{- $stages := ternary (list "tokenizer" "decoder") (list "tokenizer" "encoder" "decoder") (default false $model.textOnly) -}}
  {{- if and $model.textOnly $model.encoderOnly -}}{{- fail (printf "%s cannot be both textOnly and encoderOnly; an embedder like BERT is only encoderOnly" $model.name) -}}{{- end -}}
  {{- $stages = ternary (list "tokenizer" "encoder") $stages (default false $model.encoderOnly) -}}
  {{- $stages = ternary (list "pod") $stages (default false $model.onePod) -}}
  {{- $gatewayArgs = append $gatewayArgs (printf "--tokenizer-address=%s-%s:50051" $prefix (first $stages)) -}}
  {{- range $stage := $stages -}}
    {{- $args := list (ternary "serve" $stage (eq $stage "pod")) $model.model -}}
    {{- range $model.servedModelNames -}}{{- $args = append $args (printf "--served-model-name=%s" .) -}}{{- end -}}
    {{- range (ternary (rest $stages) (list) (eq $stage "tokenizer")) -}}
      {{- $args = append $args (printf "--%s-address=%s-%s:50051" . $prefix .) -}}
    {{- end -}}
    {{- $values := mergeOverwrite (deepCopy $root.Values.workload) (deepCopy (get $root.Values $stage)) (deepCopy (default dict (get $model $stage))) -}}
    {{- $settings := mergeOverwrite (deepCopy $root.Values.settings) (deepCopy (default dict $model.settings)) -}}
    {{- if hasKey $settings (printf "%s-replicas" $stage) -}}
      {{- fail (printf "the setting %s-replicas is for a model with onePod; for %s, set %s.replicas" $stage $model.name $stage) -}}
    {{- end -}}
    {{- $labels := dict "app.kubernetes.io/component" $stage "triptych/model" $model.name -}}
    {{- $all = append $all (dict "name" (printf "%s-%s" $prefix $stage) "prefix" $prefix "stage" $stage "args" $args "values" $values "settings" $settings "labels" $labels) -}}
  {{- end -}}
{{- end -}}
{{- $values := mergeOverwrite (deepCopy .Values.workload) (deepCopy .Values.gateway) -}}
{{- $labels := dict "app.kubernetes.io/component" "gateway" -}}
{{- $all = append $all (dict "name" (printf "%s-gateway" $name) "stage" "gateway" "args" $gatewayArgs "values" $values "settings" .Values.settings "labels" $labels) -}}
{{- toYaml (dict "all" $all) -}}
{{- end -}}
