{{- define "muster.webhookMetadata" -}}
{{- $annotations := deepCopy .Values.webhookAnnotations -}}
{{- if eq .Values.certificates.mode "certManager" -}}
{{- $_ := printf "%s/%s" .Release.Namespace (include "muster.name" .) | set $annotations "cert-manager.io/inject-ca-from" -}}
{{- end -}}
name: {{ include "muster.name" . }}
labels:
  {{- include "muster.labels" . | nindent 2 }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Fields common to all webhooks. Takes `root` and `path`. */}}
{{- define "muster.webhookFields" -}}
{{- $values := .root.Values -}}
admissionReviewVersions: [v1]
sideEffects: None
matchPolicy: Equivalent
clientConfig:
  {{- /* Where the CA is injected, even an empty caBundle would conflict with the injector. */}}
  {{- if eq $values.certificates.mode "secret" }}
  caBundle: {{ required "certificates.caBundle is required when certificates.mode is secret" $values.certificates.caBundle | b64enc }}
  {{- end }}
  service:
    name: {{ include "muster.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
    port: {{ $values.service.port }}
    path: {{ .path }}
namespaceSelector:
  matchExpressions:
    - {key: muster.dev/enabled, operator: In, values: ["true"]}
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list "kube-system" .root.Release.Namespace | uniq | toJson }}}
    {{- include "muster.matchExpressions" $values.namespaceSelector | indent 4 }}
{{- end }}

{{/* Selects a webhook's pods. Takes `root` and optional `excludedLabels`. The caller can append matchConditions. */}}
{{- define "muster.podSelectors" -}}
objectSelector:
  matchExpressions:
    - {key: muster.dev/ignore, operator: NotIn, values: ["true"]}
    {{- range .excludedLabels }}
    - {key: {{ . }}, operator: DoesNotExist}
    {{- end }}
    {{- include "muster.matchExpressions" .root.Values.objectSelector | indent 4 }}
matchConditions:
  - name: not-a-mirror-pod
    expression: >-
      !has(object.metadata.annotations) || !('kubernetes.io/config.mirror' in object.metadata.annotations)
{{- end }}

{{/* Converts a label selector to matchExpressions, so that it can narrow the built-in selector but not override it. */}}
{{- define "muster.matchExpressions" -}}
{{- range $key, $value := .matchLabels }}
- {key: {{ quote $key }}, operator: In, values: [{{ quote $value }}]}
{{- end }}
{{- range .matchExpressions }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* CEL. `.?` makes an absent field compare as absent instead of raising an error. */}}
{{- define "muster.createdOrMetadataChanged" -}}
request.operation == 'CREATE' || object.metadata.?labels != oldObject.metadata.?labels || object.metadata.?annotations != oldObject.metadata.?annotations
{{- end }}
