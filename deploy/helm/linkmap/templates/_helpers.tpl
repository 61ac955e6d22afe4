{{- define "linkmap.name" -}}
{{- ternary .Release.Name (printf "%s-linkmap" .Release.Name) (contains "linkmap" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside namespaces, which two releases of one name must not share. */}}
{{- define "linkmap.clusterName" -}}
{{ .Release.Namespace }}-{{ include "linkmap.name" . }}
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

{{/* These two take (list $ COMPONENT). */}}
{{- define "linkmap.selector" -}}
app.kubernetes.io/name: linkmap
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "linkmap.metadata" -}}
name: {{ include "linkmap.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "linkmap.selector" . | nindent 2 }}
{{- end }}

{{- define "linkmap.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes (list PRIVILEGED CAPABILITIES). SYS_ADMIN always allows privilege escalation. */}}
{{- define "linkmap.security" -}}
readOnlyRootFilesystem: true
{{- if first . }}
privileged: true
{{- else }}
{{- if not (has "SYS_ADMIN" (last .)) }}
allowPrivilegeEscalation: false
{{- end }}
capabilities:
  drop: [ALL]
  {{- with last . }}
  add: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the port. */}}
{{- define "linkmap.probes" -}}
ports:
  - {name: {{ ternary "metrics" (printf "metrics-%d" (int .)) (eq (int .) 8080) }}, containerPort: {{ . }}}
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 3
  timeoutSeconds: 3
{{- end }}

{{/* Takes whether the container lists MIG instances. */}}
{{- define "linkmap.nvidiaEnv" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
{{- if . }}
- {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
{{- end }}
{{- end }}

{{/*
What cndev needs in both pods: the host's directories in which it is looked for, and the host's /dev.
A privileged container's own /dev is fixed at its start, and would never show a driver that is loaded later.
*/}}
{{- define "linkmap.cndevMounts" -}}
- {name: cndev, mountPath: /host/usr/local/neuware/lib64, readOnly: true}
- {name: lib, mountPath: /host/usr/lib, readOnly: true}
- {name: lib64, mountPath: /host/usr/lib64, readOnly: true}
- {name: live-dev, mountPath: /dev}
{{- end }}

{{- define "linkmap.cndevVolumes" -}}
- {name: cndev, hostPath: {path: {{ quote .Values.host.cndevDir }}, type: DirectoryOrCreate}}
- {name: lib, hostPath: {path: /usr/lib, type: Directory}}
- {name: lib64, hostPath: {path: /usr/lib64, type: DirectoryOrCreate}}
- {name: live-dev, hostPath: {path: /dev, type: Directory}}
{{- end }}

{{/* What the pods on each node have in common. The host's directories belong to root. */}}
{{- define "linkmap.nodePod" -}}
securityContext:
  runAsUser: 0
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.seLinuxOptions }}
  seLinuxOptions: {{ toJson . }}
  {{- end }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" }}
{{- with index $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Takes (list RULES RULE), and gives, as JSON, the sidecar's flags that keep the cards of every rule with RULE's source and file.
An entry can name a card in three ways, so only the sidecar can tell which cards two lists have in common.
*/}}
{{- define "linkmap.cardFlags" -}}
{{- $flags := list }}
{{- $keepsAll := false }}
{{- range first . }}
  {{- if and (eq .source (last $).source) (eq (.file | default "") ((last $).file | default "")) }}
    {{- if not (or .only .except) }}
      {{- $keepsAll = true }}
    {{- else if $flags }}
      {{- $flags = append $flags (print "--also=" (pick . "only" "except" | toJson)) }}
    {{- else }}
      {{- with .only }}{{ $flags = append $flags (print "--only=" (join "," .)) }}{{ end }}
      {{- with .except }}{{ $flags = append $flags (print "--except=" (join "," .)) }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- ternary list $flags $keepsAll | toJson }}
{{- end }}

{{/* The rules and files in force, and everything that follows from them, as JSON. */}}
{{- define "linkmap.plan" -}}
{{- $rules := deepCopy .Values.sources }}
{{- $files := deepCopy .Values.files }}
{{- if .Values.demo }}
  {{- $rules = list (dict "source" "file" "name" "example.com/accel" "file" "demo.json") }}
{{- else if .Values.smarter }}
  {{- $rules = list }}
{{- end }}
{{- $needs := dict }}
{{- $prefixes := list }}
{{- $sidecars := dict }}
{{- $partitions := dict }}
{{- range $rules }}
  {{- $share := .share | default dict }}
  {{- $prefix := get . "assigned-by" }}
  {{- $_ := set $needs .source true }}
  {{- $_ = set $needs ($share.limit | default "none") true }}
  {{- /* YAML reads a bare `off` as false. */}}
  {{- if kindIs "bool" .monitoring }}{{ $_ = set . "monitoring" "off" }}{{ end }}
  {{- if and .library (eq .source "cambricon") }}{{ fail "sources: set host.cndevDir instead of `library`" }}{{ end }}
  {{- if $share.sriov }}{{ $_ = set $needs "sriov" true }}{{ end }}
  {{- if eq (.api | default "") "dra" }}{{ $_ = set $needs "dra" true }}{{ end }}
  {{- if has .partitions (list "single" "mixed") }}{{ $_ = set $partitions .source .partitions }}{{ end }}
  {{- if .cnmon }}{{ $_ = set $needs "cnmon" (dir .cnmon) }}{{ end }}
  {{- if $prefix }}{{ $prefixes = append $prefixes $prefix | uniq }}{{ end }}
  {{- if and (eq $prefix "doslab.io") (eq ($share.limit | default "") "vcuda") }}{{ $_ = set $needs "kubeGpu" true }}{{ end }}
  {{- if and (ne .source "dev") (not (hasKey $sidecars .source)) }}{{ $_ = set $sidecars .source . }}{{ end }}
  {{- if and (eq .source "file") (not (hasKey $files (.file | default ""))) }}
    {{- if ne (.file | default "") "demo.json" }}{{ fail (printf "sources: the file %v is not in `files`" .file) }}{{ end }}
    {{- $_ = set $files "demo.json" ($.Files.Get "files/demo.json") }}
  {{- end }}
{{- end }}
{{- if and $needs.gemini (not .Values.manager.enabled) }}{{ fail "`limit: gemini` needs manager.enabled" }}{{ end }}
{{- dict "rules" $rules "files" $files "needs" $needs "prefixes" $prefixes "sidecars" $sidecars "partitions" $partitions
      "api" (or .Values.plugin.watchPods (hasKey $needs "dra") (gt (len $prefixes) 0))
      "timeShares" (and .Values.manager.enabled (or .Values.manager.timeShares (hasKey $needs "gemini"))) | toJson }}
{{- end }}

{{/* Takes (list $ COMPONENT BINDING ROLE). */}}
{{- define "linkmap.binding" -}}
{{- $root := first . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "linkmap.clusterName" $root }}-{{ index . 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "linkmap.name" $root }}-{{ index . 1 }}, namespace: {{ quote $root.Release.Namespace }}}
{{- end }}
