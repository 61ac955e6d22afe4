{{- /* With `cleanUp`, the release consists of these objects alone. deploy/clean-up installs it, waits, and removes it. */}}
{{- if .Values.cleanUp }}
{{- $object := list . "clean-up" }}
{{- $role := include "linkmap.objectClusterName" $object }}
{{- $host := .Values.host }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "linkmap.metadata" $object | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
{{ include "linkmap.binding" (list $object $role $role) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "linkmap.metadata" $object | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "linkmap.selector" $object | nindent 6 }}
  template:
    metadata: {{- include "linkmap.podMetadata" (list $object dict) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "linkmap.objectName" $object }}
      securityContext: {{- include "linkmap.nodeSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge dict (.Values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toJson }}
      affinity: {{ .Values.affinity | default dict | toJson }}
      tolerations: [{operator: Exists}]
      containers:
        - name: clean-up
          {{- include "linkmap.image" . | nindent 10 }}
          command: [/usr/local/bin/linkmap-plugin, clean-up]
          args:
            - --root=/host
            - {{ print "--features-dir=" $host.featuresDir | quote }}
            - {{ print "--plugin-dir=" $host.pluginDir | quote }}
            - {{ print "--cdi-dir=" ($host.cdiDir | default "/var/run/cdi") | quote }}
            {{- with $host.registryDir }}
            - {{ print "--registry-dir=" . | quote }}
            {{- end }}
            - --listen=:8080
            - --log-format={{ .Values.logFormat }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- /* Other users' containers have left files in the shares' directories, which may have the sticky bit. */}}
          securityContext: {{- include "linkmap.security" (dict "capabilities" (dict "DAC_OVERRIDE" true "FOWNER" true)) | nindent 12 }}
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
            periodSeconds: 2
          # It requests no resources, so that it also fits on a full node.
          volumeMounts:
            - {name: host, mountPath: /host}
      volumes:
        # Mounting each directory would create it on the nodes that never had it.
        - {name: host, hostPath: {path: /, type: Directory}}
{{- end }}
