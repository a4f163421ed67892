# A plain Job for Volcano: muster adds no gate and creates a PodGroup of four.
apiVersion: batch/v1
kind: Job
metadata:
  name: solve
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      annotations:
        scheduling.volcano.sh/queue-name: default
    spec:
      schedulerName: volcano
      restartPolicy: Never
      containers:
        - {name: main, image: busybox, command: [sleep, "60"]}
