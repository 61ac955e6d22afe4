{{/* The start of every object's name. */}}
{{- define "linkmap.name" -}}
{{- $chart := .Values.nameOverride | default "linkmap" }}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $chart) (contains $chart .Release.Name) }}
{{- .Values.fullnameOverride | default $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{/* The cluster's version, as in v1.34.0. Argo CD gives no patch number, and managed clusters add a suffix. */}}
{{- define "linkmap.kubeVersion" -}}
{{- $version := semver (regexFind "[0-9]+\\.[0-9]+(\\.[0-9]+)?" .Capabilities.KubeVersion.Version) -}}
v{{ $version.Major }}.{{ $version.Minor }}.{{ $version.Patch }}
{{- end }}

{{/* The lease goes by the scheduler's name alone, so that all releases with that name elect one leader. */}}
{{- define "linkmap.lease" -}}
{{- $name := .Values.manager.scheduler.name -}}
linkmap-scheduler-{{ regexFind "^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$" $name | default (sha256sum $name | trunc 16) }}
{{- end }}

{{/* The next four take (list $ COMPONENT), or (list $ COMPONENT GROUP) for an object of one node group. */}}
{{- define "linkmap.objectName" -}}
{{ list (include "linkmap.name" (first .)) (index (append . dict) 2).name (index . 1) | compact | join "-" }}
{{- end }}

{{/* For an object outside namespaces, which two releases of one name must not share. */}}
{{- define "linkmap.objectClusterName" -}}
{{ (first .).Release.Namespace }}-{{ include "linkmap.objectName" . }}
{{- end }}

{{/* Kubernetes refuses to change a selector, so the name overrides leave it alone. */}}
{{- define "linkmap.selector" -}}
app.kubernetes.io/name: linkmap
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- with (index (append . dict) 2).name }}
linkmap/node-group: {{ quote . }}
{{- end }}
{{- end }}

{{- define "linkmap.metadata" -}}
name: {{ include "linkmap.objectName" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "linkmap.selector" . | nindent 2 }}
{{- end }}

{{/* Takes (list OBJECT BINDING ROLE), where OBJECT is the list that names a service account, as above. */}}
{{- define "linkmap.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ index . 1 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "linkmap.objectName" (first .) }}, namespace: {{ quote (first (first .)).Release.Namespace }}}
{{- end }}
