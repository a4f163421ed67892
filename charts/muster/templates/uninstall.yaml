{{- if .Values.uninstallHook.enabled -}}
{{- $name := print (include "muster.name" .) "-uninstall" -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    # Delete a failed or timed-out Job, or it could later unregister the webhooks of a release that is still installed.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 3
  # Just under Helm's default timeout of five minutes.
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/component" "uninstall") (include "muster.selectorLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "muster.podSpec" . | nindent 6 }}
      containers:
        - name: uninstall
          command: [muster, uninstall]
          {{- include "muster.containerFields" . | nindent 10 }}
          resources:
            # Zero, so that the pod starts on a full cluster without preempting other pods.
            requests: {cpu: "0", memory: "0"}
            limits: {{ (.Values.resources).limits | default dict | toJson }}
          env:
            {{- include "muster.env" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
---
# A separate ServiceAccount, so that the server cannot delete a webhook configuration.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [{{ include "muster.name" . }}]
    verbs: [get, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [list, delete]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [list, delete]
  {{- include "muster.kindRbacRules" (dict "root" . "requiredField" "suspend" "verbs" "list, patch") | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
