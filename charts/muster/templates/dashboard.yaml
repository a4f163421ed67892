{{- if (.Values.dashboard).enabled -}}
{{- if not .Values.metrics.port }}{{ fail "dashboard.enabled needs a metrics.port other than 0" }}{{ end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.name" . }}-dashboard
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- merge (include "muster.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
  {{- with .Values.dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  muster.json: |
    {{- .Files.Get "dashboards/muster.json" | nindent 4 }}
{{- end }}
