{{- if .Values.manager.enabled }}
{{- $plan := include "linkmap.plan" . | fromJson }}
{{- $name := include "linkmap.name" . }}
{{- $scheduler := .Values.manager.scheduler }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "linkmap.metadata" (list . "manager") | nindent 2 }}
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection: {leaderElect: false}
    percentageOfNodesToScore: 100
    profiles:
      - schedulerName: {{ quote $scheduler.name }}
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        prioritizeVerb: prioritize
        bindVerb: bind
        weight: 10
        nodeCacheCapable: true
        httpTimeout: 30s
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "linkmap.metadata" (list . "manager") | nindent 2 }}
spec:
  # Two managers would be safe, but two schedulers of one name would race for each pod.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "linkmap.selector" (list . "manager") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "linkmap.selector" (list . "manager") | nindent 8 }}
      annotations:
        linkmap/scheduler-name: {{ quote $scheduler.name }}
    spec:
      serviceAccountName: {{ $name }}-manager
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.manager.nodeSelector }}
      tolerations: {{ toJson .Values.manager.tolerations }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      containers:
        - name: manager
          {{- include "linkmap.image" . | nindent 10 }}
          command: [/usr/local/bin/linkmap-manager]
          args:
            - --listen=:8080
            - --log-format={{ .Values.logFormat }}
            {{- if $plan.timeShares }}
            - --kubeshare-listen=:9797
            - --namespace={{ .Release.Namespace }}
            {{- end }}
          securityContext: {{- include "linkmap.security" false | nindent 12 }}
          {{- include "linkmap.probes" 8080 | nindent 10 }}
          resources: {{ toJson .Values.manager.resources }}
        - name: scheduler
          image: {{ printf "%s:%s" $scheduler.image.repository ($scheduler.image.tag | default (include "linkmap.kubeVersion" .)) | quote }}
          command: [kube-scheduler]
          args: [--config=/etc/linkmap/scheduler.yaml, --authentication-skip-lookup]
          securityContext: {{- include "linkmap.security" false | nindent 12 }}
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
