{{- define "linkmap.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceNamespace: kube-system
  resourceName: {{ include "linkmap.lease" . }}
percentageOfNodesToScore: 100
profiles:
  - schedulerName: {{ quote .Values.manager.scheduler.name }}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 10
    nodeCacheCapable: true
    httpTimeout: 30s
{{- end }}
{{- $plan := include "linkmap.plan" . | fromJson }}
{{- if $plan.manager }}
{{- $name := include "linkmap.name" . }}
{{- $scheduler := .Values.manager.scheduler }}
{{- $replicas := .Values.manager.replicas | default 1 | int }}
{{- if eq $scheduler.name "default-scheduler" }}
{{- fail "manager.scheduler.name must not be default-scheduler, or two schedulers would place the same pods. To have the manager place unchanged pods, set manager.adoptPods" }}
{{- end }}
{{- if and $plan.timeShares (gt $replicas 1) }}
{{- fail "manager.replicas must be 1 with time shares, since a node talks to one manager" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "linkmap.metadata" (list . "manager") | nindent 2 }}
data:
  scheduler.yaml: |
    {{- include "linkmap.schedulerConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "linkmap.metadata" (list . "manager") | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  {{- if gt $replicas 1 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "linkmap.selector" (list . "manager") | nindent 6 }}
  template:
    {{- $annotations := dict "linkmap/scheduler-name" $scheduler.name "checksum/config" (include "linkmap.schedulerConfig" . | sha256sum) }}
    metadata: {{- include "linkmap.podMetadata" (list (list . "manager") $annotations) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}-manager
      securityContext: {{- include "linkmap.nonRootSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.manager.nodeSelector }}
      tolerations: {{ toJson .Values.manager.tolerations }}
      {{- with .Values.manager.affinity }}
      affinity: {{ toJson . }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "linkmap.selector" (list . "manager") | nindent 20 }}
      {{- end }}
      priorityClassName: {{ .Values.manager.priorityClassName | default .Values.priorityClassName | quote }}
      containers:
        - name: manager
          {{- include "linkmap.image" . | nindent 10 }}
          command: [/usr/local/bin/linkmap-manager]
          args:
            - --listen=:8080
            - --log-format={{ .Values.logFormat }}
            {{- if eq (toString (.Values.ranking).pack) "false" }}
            - --no-pack
            {{- end }}
            {{- if $plan.timeShares }}
            - --kubeshare-listen=:9797
            - --namespace={{ .Release.Namespace }}
            {{- end }}
          securityContext: {{- include "linkmap.security" dict | nindent 12 }}
          {{- include "linkmap.probes" 8080 | nindent 10 }}
          resources: {{ toJson .Values.manager.resources }}
          {{- with .Values.manager.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          {{- with .Values.manager.extraVolumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
        - name: scheduler
          image: {{ printf "%s:%s" $scheduler.image.repository ($scheduler.image.tag | default (include "linkmap.kubeVersion" .)) | quote }}
          command: [kube-scheduler]
          args: [--config=/etc/linkmap/scheduler.yaml, --authentication-skip-lookup]
          securityContext: {{- include "linkmap.security" dict | nindent 12 }}
          livenessProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{ toJson $scheduler.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/linkmap, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-manager}}
        {{- range .Values.manager.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- if $plan.timeShares }}
---
apiVersion: v1
kind: Service
metadata: {{- include "linkmap.metadata" (list . "manager") | nindent 2 }}
spec:
  # Headless, since the manager checks each client's address and a proxy might hide it.
  clusterIP: None
  selector: {{- include "linkmap.selector" (list . "manager") | nindent 4 }}
  ports:
    - {name: kubeshare, port: 9797}
{{- end }}
{{- end }}
