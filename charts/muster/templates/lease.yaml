# Empty, and rendered only so that Helm removes it. The replicas write the spec.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "muster.metadata" . | nindent 2 }}
