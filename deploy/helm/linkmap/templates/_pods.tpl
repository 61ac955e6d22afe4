{{- define "linkmap.image" -}}
{{- $image := .Values.image -}}
image: {{ list (print $image.repository ":" ($image.tag | default .Chart.AppVersion)) $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes (list OBJECT ANNOTATIONS), with OBJECT as for "linkmap.selector". The chart's own keys win over the user's. */}}
{{- define "linkmap.podMetadata" -}}
{{- $values := (first (first .)).Values -}}
labels: {{- merge (include "linkmap.selector" (first .) | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (last .) ($values.podAnnotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes a container's needs, from _needs.tpl. */}}
{{- define "linkmap.security" -}}
readOnlyRootFilesystem: true
{{- if .privileged }}
privileged: true
{{- else }}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
  {{- with .capabilities }}
  add: {{ keys . | sortAlpha | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the port. */}}
{{- define "linkmap.portName" -}}
{{ ternary "metrics" (printf "metrics-%d" (int .)) (eq (int .) 8080) }}
{{- end }}

{{/* Takes the port. */}}
{{- define "linkmap.probes" -}}
ports:
  - {name: {{ include "linkmap.portName" . }}, containerPort: {{ . }}}
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 3
  timeoutSeconds: 3
{{- end }}

{{/* Takes (list NEEDS VALUES), the container's needs and its program's values. */}}
{{- define "linkmap.nodeContainer" -}}
{{- $needs := first . }}
{{- $values := last . -}}
securityContext: {{- include "linkmap.security" $needs | nindent 2 }}
resources: {{ toJson $values.resources }}
{{- if or $needs.env $values.extraEnv }}
env:
  {{- /* Kubernetes refuses two variables of one name, so the user's replaces the chart's. */}}
  {{- $env := deepCopy ($needs.env | default dict) }}
  {{- range $values.extraEnv }}{{ $_ := unset $env .name }}{{ end }}
  {{- range $name, $variable := $env }}
  - {{ merge (dict "name" $name) $variable | toJson }}
  {{- end }}
  {{- range $values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/linkmap, readOnly: true}
  {{- range $path, $mount := $needs.mounts }}
  - {name: {{ $mount.name }}, mountPath: {{ quote $path }}, readOnly: {{ not $mount.writable }}}
  {{- end }}
  {{- range $values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The host's directories belong to root. */}}
{{- define "linkmap.nodeSecurity" -}}
runAsUser: 0
seccompProfile: {type: RuntimeDefault}
{{- with .Values.seLinuxOptions }}
seLinuxOptions: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "linkmap.nonRootSecurity" -}}
runAsNonRoot: true
runAsUser: 65532
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
A node group's DaemonSet, but for its containers and its service account, which follow it.
Takes a dict of the `root` context, the `group`, the `program`, each container's `needs`, and the pod's `annotations`.
*/}}
{{- define "linkmap.daemonSet" -}}
{{- $values := .root.Values }}
{{- $object := list .root .program .group }}
{{- $strategy := $values.updateStrategy | default (dict "rollingUpdate" (dict "maxSurge" 0 "maxUnavailable" "10%")) }}
{{- if not (has (($strategy.rollingUpdate).maxSurge | default 0 | toString) (list "0" "0%")) }}
{{- fail "updateStrategy: maxSurge must be 0, since older kubelets drop a new plugin when the one before it exits" }}
{{- end }}
{{- $volumes := dict }}
{{- range .needs }}{{ range .mounts }}{{ $_ := set $volumes .name . }}{{ end }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "linkmap.metadata" $object | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "linkmap.selector" $object | nindent 6 }}
  updateStrategy: {{ toJson $strategy }}
  template:
    metadata: {{- include "linkmap.podMetadata" (list $object .annotations) | nindent 6 }}
    spec:
      securityContext: {{- include "linkmap.nodeSecurity" .root | nindent 8 }}
      {{- with $values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with $values.priorityClassName | default $values.nodePriorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- range $key, $value := .group.placement }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "linkmap.objectName" (list .root "config" .group) }}}}
        {{- range $volumes }}
        - {name: {{ .name }}, hostPath: {path: {{ quote .path }}, type: {{ if .mustExist }}Directory{{ else }}DirectoryOrCreate{{ end }}}}
        {{- end }}
        {{- range (get $values .program).extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
