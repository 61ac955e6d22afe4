{{- /* Outside kube-system, GKE admits a pod of a system priority class only if a quota covers that class. */}}
{{- $class := .Values.priorityClassName | default .Values.nodePriorityClassName | default "" }}
{{- if and (contains "-gke" .Capabilities.KubeVersion.Version) (hasPrefix "system-" $class) (ne .Release.Namespace "kube-system") }}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "linkmap.metadata" (list . "priority") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote $class }}]}
{{- end }}
