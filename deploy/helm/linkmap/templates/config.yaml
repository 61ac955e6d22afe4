{{- $plan := include "linkmap.plan" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "linkmap.metadata" (list . "config") | nindent 2 }}
data:
  {{- if and (not $plan.rules) (kindIs "string" .Values.smarter) }}
  config.yaml: {{ toJson .Values.smarter }}
  {{- else }}
  config.yaml: |
    {{- ternary (dict "resources" $plan.rules) .Values.smarter (gt (len $plan.rules) 0) | toYaml | nindent 4 }}
  {{- end }}
  {{- range $name, $content := $plan.files }}
  {{ $name | quote }}: {{ ternary $content (toPrettyJson $content) (kindIs "string" $content) | toJson }}
  {{- end }}
