{{- if not .Values.priorityClassName -}}
{{- $name := include "muster.name" . -}}
# Not a system class, because many clusters restrict those to kube-system.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
# The maximum value for a non-system class.
value: 1000000000
description: For muster's own pods, so that no workload preempts them.
---
# Any pod may use any PriorityClass, and this one would put it at the head of the queue.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-priority
  labels:
    {{- include "muster.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  validations:
    - expression: >-
        !has(object.spec.priorityClassName) || object.spec.priorityClassName != '{{ $name }}' ||
        request.namespace == '{{ .Release.Namespace }}'
      message: the PriorityClass {{ $name }} is only for muster's own pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-priority
  labels:
    {{- include "muster.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-priority
  validationActions: [Deny]
{{- end }}
