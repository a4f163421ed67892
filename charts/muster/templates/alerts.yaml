{{- if .Values.alerts.enabled -}}
{{- if not .Values.metrics.port }}{{ fail "alerts.enabled needs a metrics.port other than 0" }}{{ end -}}
{{- $name := include "muster.name" . -}}
{{- $selector := printf "{namespace=%q, service=%q}" .Release.Namespace $name -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "muster.labels" . | fromYaml) .Values.alerts.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: muster
      rules:
        - alert: MusterNoLeader
          expr: absent(muster_caught_up{{ $selector }} == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No muster replica is reconciling, so no gang is being released.
            description: Read `kubectl -n {{ .Release.Namespace }} logs deployment/{{ $name }}`.
        - alert: MusterUnexplainedGatedPods
          expr: max(muster_unexplained_gated_pods{{ $selector }}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Pods have muster's scheduling gate, but no waiting Gang accounts for them.
            description: Compare the SchedulingGated pods with `kubectl get gangs -A`.
        - alert: MusterPodsMissedWebhook
          {{- $missed := print "muster_missed_pods_total" $selector }}
          # After an outage a replica counts missed pods before its first scrape, which increase() does not detect.
          expr: increase({{ $missed }}[15m]) > 0 or ({{ $missed }} > 0 unless {{ $missed }} offset 15m)
          labels: {severity: warning}
          annotations:
            summary: Pods were created without muster's admission webhook, so they were not queued and a gang may have started partially.
            description: The leader's log names them. The API server's log says why it could not call the webhook.
        - alert: MusterCertificateExpiring
          expr: min(muster_certificate_expiry_timestamp_seconds{{ $selector }} > 0) - time() < {{ include "muster.durationSeconds" .Values.alerts.certificateExpiry }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: muster's serving certificate expires within {{ .Values.alerts.certificateExpiry }}.
            description: It has not been renewed. Once it expires, the API server cannot call the webhooks.
{{- end }}
