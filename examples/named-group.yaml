# Two Jobs that start as one gang of three.
apiVersion: batch/v1
kind: Job
metadata:
  name: server
  labels:
    muster.dev/group: experiment
    muster.dev/group-size: "3"
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - {name: server, image: busybox, command: [sleep, "30"]}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: workers
  labels:
    muster.dev/group: experiment
    muster.dev/group-size: "3"
spec:
  parallelism: 2
  completions: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - {name: worker, image: busybox, command: [sleep, "30"]}
