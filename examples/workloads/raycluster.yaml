# A head and four workers. With autoscaling, the quorum is the head and minReplicas.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - {name: head, image: rayproject/ray}
  workerGroupSpecs:
    - groupName: workers
      replicas: 4
      minReplicas: 2
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - {name: worker, image: rayproject/ray}
