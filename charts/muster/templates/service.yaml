apiVersion: v1
kind: Service
metadata:
  {{- include "muster.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "muster.selectorLabels" . | nindent 4 }}
  ports:
    - {name: https, port: {{ .Values.service.port }}, targetPort: https}
    {{- with .Values.metrics.port }}
    - {name: metrics, port: {{ . }}, targetPort: metrics}
    {{- end }}
