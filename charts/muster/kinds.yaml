# The built-in workload kinds. With the `kinds` value, they generate both the RBAC and the webhook rules.
# Every kind is read and validated. runToCompletion: timestamped on creation. suspend: muster may patch it.
kinds:
  - {apiVersion: apps/v1, plural: deployments}
  - {apiVersion: apps/v1, plural: replicasets}
  - {apiVersion: apps/v1, plural: statefulsets}
  - {apiVersion: argoproj.io/v1alpha1, plural: workflows, runToCompletion: true}
  - {apiVersion: batch/v1, plural: cronjobs}
  - {apiVersion: batch/v1, plural: jobs, runToCompletion: true, suspend: true}
  - {apiVersion: jobset.x-k8s.io/v1alpha2, plural: jobsets, runToCompletion: true, suspend: true}
  - {apiVersion: kubeflow.org/v1, plural: jaxjobs, runToCompletion: true, suspend: true}
  - {apiVersion: kubeflow.org/v1, plural: pytorchjobs, runToCompletion: true, suspend: true}
  - {apiVersion: kubeflow.org/v1, plural: tfjobs, runToCompletion: true, suspend: true}
  - {apiVersion: kubeflow.org/v1, plural: xgboostjobs, runToCompletion: true, suspend: true}
  - {apiVersion: kubeflow.org/v2beta1, plural: mpijobs, runToCompletion: true, suspend: true}
  - {apiVersion: leaderworkerset.x-k8s.io/v1, plural: leaderworkersets}
  - {apiVersion: ray.io/v1, plural: rayclusters, runToCompletion: true, suspend: true}
  - {apiVersion: ray.io/v1, plural: rayjobs, runToCompletion: true, suspend: true}
  - {apiVersion: ray.io/v1, plural: rayservices}
  - {apiVersion: sparkoperator.k8s.io/v1beta2, plural: sparkapplications, runToCompletion: true}
  - {apiVersion: trainer.kubeflow.org/v1alpha1, plural: trainjobs, runToCompletion: true, suspend: true}
