{{- $groups := (include "linkmap.plan" . | fromJson).groups }}
{{- $labels := include "linkmap.selector" (list . "monitoring") | fromYaml }}
{{- $monitoring := .Values.monitoring }}
{{- if and $groups ($monitoring.podMonitor).enabled }}
{{- $containers := 1 }}
{{- range $groups }}{{ $containers = max $containers (len .sidecars) }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "linkmap.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge dict $labels ($monitoring.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- omit $labels "app.kubernetes.io/component" | toYaml | nindent 6 }}
  podMetricsEndpoints:
    {{- range until (int $containers) }}
    - port: {{ include "linkmap.portName" (add 8080 .) }}
      # In linkmap_card_holder, `namespace` and `pod` name the holder, and must not be replaced with the plugin's own.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    {{- end }}
{{- end }}
{{- if and $groups ($monitoring.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "linkmap.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge dict $labels ($monitoring.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
