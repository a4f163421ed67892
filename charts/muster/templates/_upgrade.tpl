{{/*
Helm updates the webhooks' CA bundle immediately, but the replicas roll one by one. If the API server stops trusting
the old replicas, pods bypass admission. So such an upgrade fails here, before anything is applied.
*/}}
{{- define "muster.validateCertificateUpgrade" -}}
{{- $name := include "muster.name" . -}}
{{- $desired := .Values.certificates -}}
{{- $live := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" $name -}}
{{- $deployment := lookup "apps/v1" "Deployment" .Release.Namespace $name -}}
{{- if and $live $deployment -}}

{{- $mode := "managed" -}}
{{- range $deployment.spec.template.spec.volumes -}}
{{- if eq .name "tls" -}}
{{- $isInjected := hasKey ($live.metadata.annotations | default dict) "cert-manager.io/inject-ca-from" -}}
{{- $mode = and $isInjected (eq .secret.secretName (print $name "-serving")) | ternary "certManager" "secret" -}}
{{- end -}}
{{- end -}}
{{- if ne $mode $desired.mode -}}
{{- fail (printf "certificates.mode cannot change from %s to %s in an upgrade, because pods would bypass muster meanwhile. Nothing was changed. See Certificates in docs/install.md." $mode $desired.mode) -}}
{{- end -}}

{{- if eq $mode "secret" -}}
{{- $bundle := (first $live.webhooks).clientConfig.caBundle | default "" | b64dec | nospace -}}
{{- $trusted := regexFindAll "BEGINCERTIFICATE-+[^-]+" $bundle -1 -}}
{{- $retainsTrustedCA := empty $trusted -}}
{{- range $trusted -}}
{{- $retainsTrustedCA = or $retainsTrustedCA (contains . (nospace $desired.caBundle)) -}}
{{- end -}}
{{- if not $retainsTrustedCA -}}
{{- fail "certificates.caBundle keeps none of the CAs in use, so pods would bypass muster. Nothing was changed. Add the new CA beside the old one, then change the certificate, then drop the old CA." -}}
{{- end -}}
{{- end -}}

{{- end -}}
{{- end }}
