# Two groups, each a leader and three workers. Each group starts on its own.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 4
    workerTemplate:
      spec:
        containers:
          - {name: main, image: busybox, command: [sleep, "3600"]}
