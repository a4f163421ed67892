# Four pods that start together or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels:
    muster.dev/min-members: all
spec:
  parallelism: 4
  completions: 4
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: busybox
          command: [sleep, "30"]
          resources:
            requests:
              cpu: 100m
