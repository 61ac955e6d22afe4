{{- $plan := include "linkmap.plan" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "linkmap.metadata" (list . "config") | nindent 2 }}
data:
  {{- if and (not $plan.rules) (kindIs "string" .Values.smarter) }}
  config.yaml: {{ toJson .Values.smarter }}
  {{- else if contains "\"groups\":" (toJson $plan.rules) }}
  {{- /* toYaml would drop the quotes of a serial number such as 208E35554853. */}}
  config.yaml: {{ dict "resources" $plan.rules | toPrettyJson | toJson }}
  {{- else }}
  config.yaml: |
    {{- ternary (dict "resources" $plan.rules) .Values.smarter (gt (len $plan.rules) 0) | toYaml | nindent 4 }}
  {{- end }}
  {{- range $name, $content := $plan.files }}
  {{ $name | quote }}: {{ ternary $content (toPrettyJson $content) (kindIs "string" $content) | toJson }}
  {{- end }}
