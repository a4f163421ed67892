# One of the two templates that reviews/provisioning-request.json names.
apiVersion: v1
kind: PodTemplate
metadata:
  name: workers
template:
  spec:
    containers:
      - {name: worker, image: busybox}
