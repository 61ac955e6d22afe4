{{- /* `helm test` makes these for the length of its run. The pod may read the release's workloads, and nothing else. */}}
{{- define "linkmap.testMetadata" -}}
{{ include "linkmap.metadata" (list . "test") }}
annotations: {helm.sh/hook: test, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
{{- end }}
{{- $plan := include "linkmap.plan" . | fromJson }}
{{- $name := include "linkmap.objectName" (list . "test") }}
{{- $daemonSets := list }}
{{- $deployments := ternary (list (include "linkmap.objectName" (list . "manager"))) list $plan.manager }}
{{- $tolerations := .Values.manager.tolerations | default list }}
{{- range $plan.groups }}
  {{- if $.Values.plugin.enabled }}{{ $daemonSets = append $daemonSets (include "linkmap.objectName" (list $ "plugin" .)) }}{{ end }}
  {{- if .sidecars }}{{ $daemonSets = append $daemonSets (include "linkmap.objectName" (list $ "sidecar" .)) }}{{ end }}
  {{- $tolerations = concat $tolerations (.placement.tolerations | default list) | uniq }}
{{- end }}
{{- if or $daemonSets $deployments }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "linkmap.testMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "linkmap.testMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets, deployments], verbs: [get], resourceNames: {{ concat $daemonSets $deployments | toJson }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "linkmap.testMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: Pod
{{- $metadata := include "linkmap.testMetadata" . | fromYaml }}
metadata: {{- merge $metadata (include "linkmap.podMetadata" (list (list . "test") dict) | fromYaml) | toYaml | nindent 2 }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  securityContext: {{- include "linkmap.nonRootSecurity" . | nindent 4 }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: {{ toJson $tolerations }}
  # The image is known to run only where the release's other pods do.
  affinity:
    podAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels: {app.kubernetes.io/name: linkmap, app.kubernetes.io/instance: {{ quote .Release.Name }}}
  containers:
    - name: test
      {{- include "linkmap.image" . | nindent 6 }}
      command: [/usr/local/bin/linkmap-plugin, test-release]
      args:
        - --namespace={{ .Release.Namespace }}
        {{- range $daemonSets }}
        - --daemon-set={{ . }}
        {{- end }}
        {{- range $deployments }}
        - --deployment={{ . }}
        {{- end }}
      securityContext: {{- include "linkmap.security" dict | nindent 8 }}
      resources: {{ toJson .Values.plugin.resources }}
{{- end }}
