apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "walpost.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # A new copy whose config cannot be read exits within this time, before an old one is stopped for it.
  minReadySeconds: 10
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "walpost.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "walpost.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (sha256sum .Values.config)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "walpost.name" . }}
      # They would come as WALPOST_* variables.
      enableServiceLinks: false
      priorityClassName: {{ quote .Values.priorityClassName }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.affinity }}
      affinity: {{ toJson .Values.affinity }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "walpost.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: walpost
          image: "{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          # As variables, so that `kubectl exec ... walpost status` has them too.
          env:
            - { name: WALPOST_CONFIG, value: /etc/walpost/walpost.toml }
            - { name: WALPOST_HTTP, value: "0.0.0.0:9464" }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - { name: http, containerPort: 9464 }
          # Not /healthz: a restart mends no stall, and a stalled relay must still be scraped.
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/walpost, readOnly: true }
            {{- range $number, $secret := .Values.secrets }}
            - { name: secret-{{ $number }}, mountPath: "/secrets/{{ $secret }}", readOnly: true }
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: { name: {{ include "walpost.name" . }} }
        {{- range $number, $secret := .Values.secrets }}
        - name: secret-{{ $number }}
          secret: { secretName: {{ quote $secret }} }
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
