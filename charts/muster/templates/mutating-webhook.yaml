apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "muster.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: pods.muster.dev
    {{- include "muster.webhookFields" (dict "root" . "path" "/mutate") | nindent 4 }}
    failurePolicy: {{ .Values.failurePolicy }}
    # muster's lookups time out after 1.5 s, so only an outage reaches this timeout.
    timeoutSeconds: 5
    # A later webhook may add a setting or change the scheduler.
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
        scope: Namespaced
    {{- include "muster.podSelectors" (dict "root" .) | nindent 4 }}
      - name: not-a-daemonset-pod
        expression: >-
          !has(object.metadata.ownerReferences) || !object.metadata.ownerReferences.exists(owner,
          has(owner.controller) && owner.controller && has(owner.kind) && owner.kind == 'DaemonSet')
  - name: workloads.muster.dev
    {{- include "muster.webhookFields" (dict "root" . "path" "/mutate") | nindent 4 }}
    failurePolicy: {{ .Values.failurePolicy }}
    timeoutSeconds: 5
    rules:
      {{- include "muster.kindWebhookRules" (dict "root" . "requiredField" "runToCompletion" "operations" "CREATE") | trim | nindent 6 }}
