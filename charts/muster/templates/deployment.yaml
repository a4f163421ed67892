{{- $secret := include "muster.mountedSecretName" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "muster.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "muster.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "muster.selectorLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "muster.name" . }}
      {{- include "muster.podSpec" . | nindent 6 }}
      # The drain period, plus time to finish in-flight requests and exit.
      terminationGracePeriodSeconds: {{ include "muster.durationSeconds" .Values.drain | add 25 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          # A one-node cluster must still run every replica.
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "muster.selectorLabels" . | nindent 14 }}
      containers:
        - name: muster
          command: [muster, serve]
          {{- include "muster.containerFields" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          env:
            {{- include "muster.env" . | nindent 12 }}
            - {name: MUSTER_HOST, value: {{ quote .Values.host }}}
            - {name: MUSTER_PORT, value: {{ quote .Values.port }}}
            - {name: MUSTER_METRICS_PORT, value: {{ quote .Values.metrics.port }}}
            - {name: MUSTER_WORKERS, value: {{ quote .Values.workers }}}
            - {name: MUSTER_DRAIN, value: {{ quote .Values.drain }}}
            - {name: MUSTER_SWEEP_INTERVAL, value: {{ quote .Values.sweepInterval }}}
            - {name: MUSTER_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            - {name: MUSTER_FOLLOW_REGISTRATION, value: "true"}
            {{- if $secret }}
            - {name: MUSTER_CERT_DIR, value: /etc/muster/tls}
            {{- else }}
            - {name: MUSTER_CA_LIFETIME, value: {{ quote .Values.certificates.caLifetime }}}
            - {name: MUSTER_CERT_LIFETIME, value: {{ quote .Values.certificates.lifetime }}}
            {{- end }}
            {{- if .Values.clientCA.configMapName }}
            - {name: MUSTER_CLIENT_CA, value: /etc/muster/client-ca/ca.crt}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.port }}}
            {{- with .Values.metrics.port }}
            - {name: metrics, containerPort: {{ . }}}
            {{- end }}
          # Two minutes to start, since the first certificate needs the API server.
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $secret }}
            - {name: tls, mountPath: /etc/muster/tls, readOnly: true}
            {{- end }}
            {{- if .Values.clientCA.configMapName }}
            - {name: client-ca, mountPath: /etc/muster/client-ca, readOnly: true}
            {{- end }}
      volumes:
        # In memory, because the serving key is written here and a slow disk would stall heartbeats.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        {{- with $secret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with .Values.clientCA.configMapName }}
        - name: client-ca
          configMap:
            name: {{ quote . }}
            items:
              - {key: {{ quote $.Values.clientCA.key }}, path: ca.crt}
        {{- end }}
