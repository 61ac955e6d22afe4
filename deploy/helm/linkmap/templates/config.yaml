{{- range $group := (include "linkmap.plan" . | fromJson).groups }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "linkmap.metadata" (list $ "config" $group) | nindent 2 }}
data:
  {{- if $group.config }}
  config.yaml: {{ toJson $group.config }}
  {{- else if contains "\"groups\":" (toJson $group.rules) }}
  {{- /* toYaml would drop the quotes of a serial number such as 208E35554853. */}}
  config.yaml: {{ dict "resources" $group.rules | toPrettyJson | toJson }}
  {{- else }}
  config.yaml: |
    {{- dict "resources" $group.rules | toYaml | nindent 4 }}
  {{- end }}
  {{- range $name, $content := $group.files }}
  {{ $name | quote }}: {{ ternary $content (toPrettyJson $content) (kindIs "string" $content) | toJson }}
  {{- end }}
{{- end }}
