{{- if .Values.plugin.enabled }}
{{- $plan := include "linkmap.plan" . | fromJson }}
{{- $needs := $plan.needs }}
{{- $name := include "linkmap.name" . }}
{{- $host := .Values.host }}
{{- /* Listing partitions takes access to their device nodes. NVIDIA's runtime grants that to SYS_ADMIN. */}}
{{- $privileged := or $needs.cambricon $needs.sriov (omit $plan.partitions "nvidia") }}
{{- $capabilities := ternary (list "SYS_ADMIN") list (hasKey $plan.partitions "nvidia") }}
{{- /* This is for removing what other users' containers leave in their directories. */}}
{{- if or $needs.hami $needs.vcuda }}{{ $capabilities = append $capabilities "DAC_OVERRIDE" }}{{ end }}
{{- /* Host directories that the plugin finds under --root, and whether it writes to them. */}}
{{- $directories := dict }}
{{- if $needs.cnmon }}{{ $_ := set $directories $needs.cnmon false }}{{ end }}
{{- if $needs.split }}{{ $_ := set $directories "/usr/bin" false }}{{ end }}
{{- if $needs.hami }}{{ $_ := set $directories "/usr/local/vgpu" true }}{{ $_ = set $directories "/tmp/vgpulock" true }}{{ end }}
{{- if $needs.vcuda }}{{ $_ := set $directories "/etc/kube-gpu" true }}{{ end }}
{{- if $plan.timeShares }}{{ $_ := set $directories "/kubeshare" true }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "linkmap.metadata" (list . "plugin") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "linkmap.selector" (list . "plugin") | nindent 6 }}
  # Older kubelets drop a new plugin when the one before it exits, so the two must not overlap.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "linkmap.selector" (list . "plugin") | nindent 8 }}
      annotations:
        checksum/config: {{ list $plan.rules .Values.smarter | toJson | sha256sum }}
    spec:
      {{- include "linkmap.nodePod" . | nindent 6 }}
      {{- /* Kubernetes fills each of these from the other, so one that is left out keeps its last value. */}}
      {{- $account := ternary (print $name "-plugin") "default" $plan.api }}
      serviceAccountName: {{ $account }}
      serviceAccount: {{ $account }}
      {{- if not $plan.api }}
      automountServiceAccountToken: false
      {{- end }}
      containers:
        - name: plugin
          {{- include "linkmap.image" . | nindent 10 }}
          command: [/usr/local/bin/linkmap-plugin]
          args:
            - --config=/etc/linkmap/config.yaml
            - --root=/host
            - --listen=:8080
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.plugin.watchPods }}
            - --watch-pods
            {{- end }}
            {{- if $plan.timeShares }}
            - --manager={{ $name }}-manager.{{ .Release.Namespace }}.svc:9797
            {{- end }}
            {{- range .Values.plugin.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- /* Otherwise glibc keeps each rule's freed memory apart, and a reload on a large /dev passes the limit. */}}
            - {name: MALLOC_ARENA_MAX, value: "1"}
            {{- if $needs.nvidia }}
            {{- include "linkmap.nvidiaEnv" $plan.partitions.nvidia | nindent 12 }}
            {{- end }}
          securityContext:
            {{- include "linkmap.security" (list $privileged $capabilities) | nindent 12 }}
          {{- include "linkmap.probes" 8080 | nindent 10 }}
          resources: {{ toJson .Values.plugin.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/linkmap, readOnly: true}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: features, mountPath: /etc/kubernetes/node-feature-discovery/features.d, readOnly: {{ not $plan.api }}}
            {{- if not $plan.api }}
            {{- /* A plugin that writes labels needs one mount, since it renames files from .linkmap into its parent. */}}
            - {name: state, mountPath: /etc/kubernetes/node-feature-discovery/features.d/.linkmap}
            {{- end }}
            - {name: sys, mountPath: /host/sys, readOnly: {{ not $needs.sriov }}}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            {{- if $plan.prefixes }}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- end }}
            {{- if $needs.dra }}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- end }}
            {{- if $needs.cambricon }}
            {{- include "linkmap.cndevMounts" . | nindent 12 }}
            {{- end }}
            {{- range $index, $path := keys $directories | sortAlpha }}
            - {name: host-{{ $index }}, mountPath: {{ print "/host" $path | quote }}, readOnly: {{ not (get $directories $path) }}}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-config}}
        - {name: plugins, hostPath: {path: {{ quote $host.pluginDir }}, type: Directory}}
        - {name: features, hostPath: {path: {{ quote $host.featuresDir }}, type: DirectoryOrCreate}}
        {{- if not $plan.api }}
        - {name: state, hostPath: {path: {{ print $host.featuresDir "/.linkmap" | clean | quote }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: sys, hostPath: {path: {{ print $host.root "/sys" | clean | quote }}, type: Directory}}
        - {name: dev, hostPath: {path: {{ print $host.root "/dev" | clean | quote }}, type: Directory}}
        {{- if $plan.prefixes }}
        - {name: pod-resources, hostPath: {path: {{ quote $host.podResourcesDir }}, type: Directory}}
        {{- end }}
        {{- if $needs.dra }}
        - {name: registry, hostPath: {path: {{ $host.registryDir | default (print $host.pluginDir "/../plugins_registry" | clean) | quote }}, type: Directory}}
        - {name: cdi, hostPath: {path: {{ $host.cdiDir | default "/var/run/cdi" | quote }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $needs.cambricon }}
        {{- include "linkmap.cndevVolumes" . | nindent 8 }}
        {{- end }}
        {{- range $index, $path := keys $directories | sortAlpha }}
        - {name: host-{{ $index }}, hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
