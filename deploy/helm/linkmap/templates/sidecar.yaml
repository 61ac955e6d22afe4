{{- $plan := include "linkmap.plan" . | fromJson }}
{{- if and .Values.sidecar.enabled $plan.sidecars }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "linkmap.metadata" (list . "sidecar") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "linkmap.selector" (list . "sidecar") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "linkmap.selector" (list . "sidecar") | nindent 8 }}
    spec:
      {{- include "linkmap.nodePod" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- $needsSys := false }}
      containers:
        {{- range $index, $source := keys $plan.sidecars | sortAlpha }}
        {{- $rule := get $plan.sidecars $source }}
        {{- $port := add 8080 $index }}
        {{- $cardFlags := include "linkmap.cardFlags" (list $plan.rules $rule) | fromJsonArray }}
        {{- $partitions := get $plan.partitions $source }}
        {{- $listsMig := and (eq $source "nvidia") (ne $partitions "") }}
        {{- $privileged := or (eq $source "cambricon") (and $partitions (not $listsMig)) }}
        {{- /* These three find their cards elsewhere, though Intel's are numbered as sysfs has them. */}}
        {{- $readsSys := or (not (has $source (list "intel" "nvidia" "file"))) (and (eq $source "intel") $cardFlags) }}
        {{- $needsSys = or $needsSys $readsSys }}
        - name: {{ $source }}
          {{- include "linkmap.image" $ | nindent 10 }}
          command: [/usr/local/bin/linkmap-sidecar]
          args:
            {{- if eq $source "intel" }}
            - {{ print "--url=" $.Values.sidecar.xpumanagerUrl | quote }}
            {{- else if eq $source "file" }}
            - {{ print "--from=/etc/linkmap/" $rule.file | quote }}
            {{- else }}
            - --source={{ $source }}
            {{- end }}
            {{- if $readsSys }}
            - --root=/host
            {{- end }}
            {{- range $cardFlags }}
            - {{ quote . }}
            {{- end }}
            {{- with $partitions | default $rule.partitions }}
            - --partitions={{ . }}
            {{- end }}
            {{- with $rule.library }}
            - {{ print "--library=" . | quote }}
            {{- end }}
            {{- if hasKey $rule "ignore-xids" }}
            {{- /* There is no XID 0, so that stands for an empty list. */}}
            - --ignore-xids={{ get $rule "ignore-xids" | join "," | default "0" }}
            {{- end }}
            {{- if hasKey $rule "recover-after-seconds" }}
            - --recover-after-seconds={{ get $rule "recover-after-seconds" | int }}
            {{- end }}
            {{- if $.Values.sidecar.vendorLabels }}
            - --vendor-labels
            {{- end }}
            - --on-exit=keep
            - --startup-delay=0
            - --interval={{ int $.Values.sidecar.interval }}
            - --expiry={{ int $.Values.sidecar.expiry }}
            - --listen=:{{ $port }}
            - --log-format={{ $.Values.logFormat }}
            {{- range $.Values.sidecar.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if eq $source "intel" }}
          env:
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          {{- else if eq $source "nvidia" }}
          env: {{- include "linkmap.nvidiaEnv" $listsMig | nindent 12 }}
          {{- end }}
          securityContext: {{- include "linkmap.security" (list $privileged (ternary (list "SYS_ADMIN") list $listsMig)) | nindent 12 }}
          {{- include "linkmap.probes" $port | nindent 10 }}
          resources: {{ toJson $.Values.sidecar.resources }}
          volumeMounts:
            - {name: features, mountPath: /etc/kubernetes/node-feature-discovery/features.d}
            - {name: config, mountPath: /etc/linkmap, readOnly: true}
            {{- if $readsSys }}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            {{- end }}
            {{- if eq $source "cambricon" }}
            {{- /* Existing values may name a library under this path. */}}
            - {name: cndev, mountPath: /opt/cndev, readOnly: true}
            {{- include "linkmap.cndevMounts" $ | nindent 12 }}
            {{- end }}
        {{- end }}
      volumes:
        - {name: features, hostPath: {path: {{ quote .Values.host.featuresDir }}, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: {{ include "linkmap.name" . }}-config}}
        {{- if $needsSys }}
        - {name: sys, hostPath: {path: {{ print .Values.host.root "/sys" | clean | quote }}, type: Directory}}
        {{- end }}
        {{- if $plan.needs.cambricon }}
        {{- include "linkmap.cndevVolumes" . | nindent 8 }}
        {{- end }}
{{- end }}
