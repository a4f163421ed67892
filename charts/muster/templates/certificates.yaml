{{- include "muster.validateCertificateUpgrade" . -}}
{{- $name := include "muster.name" . -}}
{{- $certificates := .Values.certificates -}}
{{- if eq $certificates.mode "managed" -}}
# Empty, and rendered only so that Helm removes it. The replicas write the data.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-tls
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
type: Opaque
{{- else if eq $certificates.mode "certManager" -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "muster.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "muster.mountedSecretName" . }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  duration: {{ include "muster.goDuration" $certificates.lifetime }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ $certificates.issuerRef | default (dict "name" $name) | toJson }}
{{- if not $certificates.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "muster.metadata" . | nindent 2 }}
spec:
  ca:
    secretName: {{ $name }}-ca
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  secretName: {{ $name }}-ca
  duration: {{ include "muster.goDuration" $certificates.caLifetime }}
  # With the same key, a renewed CA still verifies the serving certificate in use.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef:
    name: {{ $name }}-root
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-root
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
