# A coordinator and two Jobs of two workers: all five pods start together.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: coordinator
      template:
        spec:
          template:
            spec:
              restartPolicy: Never
              containers:
                - {name: main, image: busybox, command: [sleep, "60"]}
    - name: workers
      replicas: 2
      template:
        spec:
          parallelism: 2
          completions: 2
          template:
            spec:
              restartPolicy: Never
              containers:
                - {name: main, image: busybox, command: [sleep, "60"]}
