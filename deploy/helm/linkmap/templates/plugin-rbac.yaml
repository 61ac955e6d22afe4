{{- $plan := include "linkmap.plan" . | fromJson }}
{{- if and .Values.plugin.enabled $plan.api }}
{{- $role := printf "%s-plugin" (include "linkmap.clusterName" .) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "linkmap.metadata" (list . "plugin") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if $plan.prefixes }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if has "linkmap" $plan.prefixes }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
  {{- /* Before 1.30 there is no DRA, and no policy that could confine these rights. */}}
  {{- if and $plan.needs.dra (semverCompare ">=1.30.0" (include "linkmap.kubeVersion" .)) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch]}
  {{- end }}
  {{- if $plan.needs.kubeGpu }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
{{ include "linkmap.binding" (list . "plugin" "plugin" $role) }}
{{- end }}
