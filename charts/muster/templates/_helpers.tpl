{{/* Truncated to 53 characters, so that the longest suffix, -uninstall, still fits in a label. */}}
{{- define "muster.name" -}}
{{- contains "muster" .Release.Name | ternary .Release.Name (print .Release.Name "-muster") | replace "." "-" | trunc 53 | trimAll "-" -}}
{{- end }}

{{- define "muster.labels" -}}
app.kubernetes.io/name: muster
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The component label excludes the uninstall pod from the Service and the PodDisruptionBudget. */}}
{{- define "muster.selectorLabels" -}}
app.kubernetes.io/name: muster
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{/* The metadata of a namespaced object named after the release. */}}
{{- define "muster.metadata" -}}
name: {{ include "muster.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "muster.labels" . | nindent 2 }}
{{- end }}

{{/* Converts the days in a duration to hours, because Go's durations have no days. */}}
{{- define "muster.goDuration" -}}
{{- range regexFindAll "[0-9.]+[a-z]+" . -1 -}}
{{- if hasSuffix "d" . }}{{ trimSuffix "d" . | mulf 24 | printf "%f" | trimAll "0" | trimSuffix "." | default "0" }}h{{ else }}{{ . }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Converts a duration to integer seconds. Templates can parse one only by adding it to a date. */}}
{{- define "muster.durationSeconds" -}}
{{- toDate "2006-01-02Z07:00" "1970-01-01Z" | mustDateModify (include "muster.goDuration" .) | unixEpoch -}}
{{- end }}

{{/* The name of the Secret to mount; empty when muster manages its own certificates. */}}
{{- define "muster.mountedSecretName" -}}
{{- if eq .Values.certificates.mode "certManager" -}}
{{ include "muster.name" . }}-serving
{{- else if eq .Values.certificates.mode "secret" -}}
{{ required "certificates.secretName is required when certificates.mode is secret" .Values.certificates.secretName }}
{{- end -}}
{{- end }}

{{/*
The plurals of the built-in and custom kinds by apiVersion, as YAML.
Takes `root` and, optionally, `requiredField`, which selects the kinds that set that field.
*/}}
{{- define "muster.kindPlurals" -}}
{{- $plurals := dict -}}
{{- range concat (.root.Files.Get "kinds.yaml" | fromYaml).kinds .root.Values.kinds -}}
{{- if or (not $.requiredField) (get . $.requiredField) -}}
{{- $_ := append (get $plurals .apiVersion | default list) .plural | uniq | set $plurals .apiVersion -}}
{{- end -}}
{{- end -}}
{{- toYaml $plurals -}}
{{- end }}

{{/* RBAC rules that grant `verbs` on the kinds of muster.kindPlurals. */}}
{{- define "muster.kindRbacRules" -}}
{{- range $apiVersion, $plurals := include "muster.kindPlurals" . | fromYaml }}
- apiGroups: [{{ dir $apiVersion | quote }}]
  resources: {{ toJson $plurals }}
  verbs: [{{ $.verbs }}]
{{- end }}
{{- end }}

{{/* Webhook rules for `operations` on the kinds of muster.kindPlurals. */}}
{{- define "muster.kindWebhookRules" -}}
{{- range $apiVersion, $plurals := include "muster.kindPlurals" . | fromYaml }}
- apiGroups: [{{ dir $apiVersion | quote }}]
  apiVersions: [{{ base $apiVersion | quote }}]
  resources: {{ toJson $plurals }}
  operations: [{{ $.operations }}]
  scope: Namespaced
{{- end }}
{{- end }}
