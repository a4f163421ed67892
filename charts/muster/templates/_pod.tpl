{{/* Fields shared by the server pods and the uninstall pod. */}}

{{- define "muster.podSpec" -}}
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | default (include "muster.name" .) | quote }}
{{- range $key := list "affinity" "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- end }}

{{- define "muster.containerFields" -}}
{{- with .Values.image -}}
{{- $tag := .tag | default $.Chart.AppVersion | toString -}}
image: {{ empty .digest | ternary (print .repository ":" $tag) (print .repository "@" .digest) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "muster.env" -}}
{{- $policy := pick .Values "maxScheduleTimeout" "passAfter" "order" "fairHalfLife" "autoscaler" "topologyLevels" "schedulers" "kinds" "namespaceSelector" "objectSelector" -}}
{{- $defaults := dict -}}
{{- range $key, $value := .Values.defaults -}}
{{- /* toString would write a large number with an exponent. */ -}}
{{- $_ := kindIs "string" $value | ternary $value (toJson $value) | set $defaults $key -}}
{{- end -}}
- name: MUSTER_NAME
  value: {{ include "muster.name" . | quote }}
- name: MUSTER_NAMESPACE
  value: {{ .Release.Namespace | quote }}
- name: MUSTER_POLICY
  value: {{ set $policy "defaults" $defaults | toJson | quote }}
{{- end }}
