{{- $common := include "muster.webhookFields" (dict "root" . "path" "/validate") -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "muster.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: pods.muster.dev
    {{- $common | nindent 4 }}
    failurePolicy: {{ .Values.failurePolicy }}
    timeoutSeconds: 5
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE, UPDATE]
        scope: Namespaced
    # The selector excludes a Job's pods at a fraction of the API server CPU time of the CEL condition below.
    {{- include "muster.podSelectors" (dict "root" . "excludedLabels" (list "batch.kubernetes.io/controller-uid")) | nindent 4 }}
      # A controller's pods are validated on their workload, where the user sees the denial.
      - name: no-controller
        expression: >-
          !has(object.metadata.ownerReferences) ||
          !object.metadata.ownerReferences.exists(owner, has(owner.controller) && owner.controller)
      - name: settings-may-have-changed
        expression: {{ include "muster.createdOrMetadataChanged" . | quote }}
  - name: workloads.muster.dev
    {{- $common | nindent 4 }}
    failurePolicy: {{ .Values.failurePolicy }}
    timeoutSeconds: 5
    rules:
      {{- include "muster.kindWebhookRules" (dict "root" . "operations" "CREATE, UPDATE") | trim | nindent 6 }}
    matchConditions:
      # Compares the spec, because a kind with no status subresource increments the generation on every status change.
      - name: settings-may-have-changed
        expression: {{ print (include "muster.createdOrMetadataChanged" .) " || object.?spec != oldObject.?spec" | quote }}
  - name: namespaces.muster.dev
    {{- $common | nindent 4 }}
    failurePolicy: {{ .Values.failurePolicy }}
    timeoutSeconds: 5
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces]
        operations: [CREATE, UPDATE]
        scope: Cluster
    matchConditions:
      - name: settings-may-have-changed
        expression: {{ include "muster.createdOrMetadataChanged" . | quote }}
  - name: provisioningrequests.muster.dev
    {{- $common | nindent 4 }}
    failurePolicy: Fail
    # This check reads PodTemplates live, for up to 4 s.
    timeoutSeconds: 10
    rules:
      - apiGroups: [autoscaling.x-k8s.io]
        apiVersions: [v1, v1beta1]
        resources: [provisioningrequests]
        operations: [CREATE]
        scope: Namespaced
