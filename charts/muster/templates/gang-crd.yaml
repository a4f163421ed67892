# A template, because Helm never upgrades what is under crds/.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gangs.muster.dev
  labels:
    {{- include "muster.labels" . | nindent 4 }}
  annotations:
    # Deleting the CRD would delete every Gang.
    helm.sh/resource-policy: keep
spec:
  group: muster.dev
  scope: Namespaced
  names: {kind: Gang, listKind: GangList, plural: gangs, singular: gang}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      {{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
      selectableFields:
        - jsonPath: .status.phase
      {{- end }}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Size, type: integer, jsonPath: .spec.size}
        - {name: Min, type: integer, jsonPath: .spec.minMembers}
        - {name: Ready, type: integer, jsonPath: .status.ready}
        - {name: Position, type: integer, jsonPath: .status.position}
        - {name: Devices, type: string, jsonPath: .status.devices}
        - {name: Est-Start, type: string, jsonPath: .status.estimatedStart}
        - {name: Priority, type: integer, jsonPath: .status.priority, priority: 1}
        - {name: Requests, type: string, jsonPath: .status.requests, priority: 1}
        - {name: Requeues, type: integer, jsonPath: .status.lastRequeueState.count, priority: 1}
        - {name: Started, type: string, jsonPath: .status.startedAt, priority: 1}
        - {name: Finished, type: string, jsonPath: .status.finishedAt, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: The state of one group of pods.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              description: The group's size, quorum and submission time. Only active and priority are meant to be edited.
              type: object
              required: [size, minMembers, createdAt]
              properties:
                size: {type: integer, minimum: 0, description: How many pods the group has when complete.}
                minMembers: {type: integer, minimum: 0, description: How many pods must start together.}
                createdAt:
                  description: When the group was submitted, in UTC to the microsecond. It orders the queue.
                  type: string
                  pattern: '^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$'
                active: {type: boolean, default: true, description: False takes the gang out of the queue.}
                priority: {type: integer, format: int32, description: Replaces its pods' priority in the order of the queue. It does not affect preemption.}
            status:
              description: The observed state of the group. Times ending in At are UTC, to the microsecond.
              type: object
              properties:
                phase:
                  type: string
                  enum: [Gathering, Provisioning, Queued, Starting, Running, Recovering, Backoff, Inactive, Suspended, Succeeded, Failed]
                reason: {type: string, description: One CamelCase word that says why the gang is in its phase or why its next pod waits.}
                message: {type: string, description: The reason in words. Its text may change in any release.}
                pods: {type: integer, description: Members that are neither finished nor being deleted.}
                gated: {type: integer, description: Members that have muster's scheduling gate.}
                scheduled: {type: integer, description: Members bound to a node.}
                ready: {type: integer, description: Members that are ready.}
                succeeded: {type: integer, description: Members that succeeded.}
                failed: {type: integer, description: Members that failed.}
                position: {type: integer, description: "Its position among all waiting entries, from 1. Far from the front it is updated less often."}
                estimatedStart: {type: string, description: When it is expected to start. Absent if that is unknown.}
                requests: {type: object, additionalProperties: {type: string}, description: The total requests of its unfinished pods.}
                devices: {type: string, description: The devices among those requests.}
                priority: {type: integer, description: Its queue priority.}
                blockedBy: {type: string, description: "The Gang that it waits behind, if that is in the same namespace."}
                domain: {type: string, description: The value of its within label on the nodes that it runs on.}
                reservedNodes: {type: array, items: {type: string}, description: The nodes on which it has reserved capacity while it waits.}
                finishedAt: {type: string, description: When it succeeded or failed.}
                attempt: {type: integer, description: The number of the current attempt to start.}
                createdAt: {type: string, description: "The submission time, from which an edited spec.createdAt is restored."}
                gatheringAt: {type: string, description: When this attempt began to gather pods.}
                lastPodAt: {type: string, description: When the latest member was created.}
                queuedAt: {type: string, description: When the gang began to wait for admission.}
                provisioningAt: {type: string, description: When nodes were requested from the autoscaler.}
                releasedAt: {type: string, description: When the gang was released to the scheduler.}
                releasedQuorum: {type: integer, description: The quorum at the time of release.}
                scheduledAt: {type: string, description: When the quorum was bound to nodes.}
                releasedStages: {type: array, items: {type: string}, description: The later stages released in this attempt.}
                startedAt: {type: string, description: When this attempt's quorum was first bound. A time limit counts from then.}
                recoveringAt: {type: string, description: Since when it has been below its quorum with no member succeeding.}
                evictedAt: {type: string, description: When the gang was evicted.}
                requeuedAt: {type: string, description: "When the gang was last sent to the back of the queue. If set, it orders the queue instead of createdAt."}
                defaultTimeLimit: {type: string, description: "The namespace's or chart's time limit when this attempt was released, or never."}
                runSeconds: {type: number, description: The seconds that counted against the time limit before runningSince.}
                runningSince: {type: string, description: Since when the time limit's clock has run. Absent while it is paused.}
                backfill:
                  description: The terms on which this attempt was admitted to reserved capacity.
                  type: object
                  properties:
                    seconds: {type: number, description: The run time that its limits allowed then.}
                    owners: {type: array, items: {type: string}, description: The queue times of the reservations' owners.}
                preemption:
                  description: The preemptions for this gang's pods.
                  type: object
                  properties:
                    active:
                      description: Each lasts from the choice of its victims until the pods are bound.
                      type: array
                      items:
                        type: object
                        properties:
                          podUid: {type: string, description: The pod that queues by itself. Absent for the quorum.}
                          startedAt: {type: string}
                          nodes: {type: array, items: {type: string}}
                          victims:
                            type: array
                            items:
                              type: object
                              properties:
                                uid: {type: string, description: The UID of a Gang or a pod.}
                                cause: {type: string, enum: [Priority, Stalled, Overrun]}
                          fingerprint: {type: string, description: "A hash of the pods, their claims and the nodes that they may use."}
                          retries: {type: integer}
                    failedAt: {type: string, description: When a preemption last ended without its pods being bound.}
                    failedFingerprint: {type: string, description: The gang preempts again only once its fingerprint differs from this.}
                onHold: {type: boolean, description: Its waiting pods are kept out of the queue by muster.dev/hold.}
                waitsForQuota: {type: boolean, description: It was evicted for insufficient ResourceQuota and is requeued when quota is available.}
                requeueState:
                  description: The current series of requeues.
                  type: object
                  properties:
                    count: {type: integer}
                    requeueAt: {type: string}
                lastRequeueState:
                  description: The latest requeue, with the count over the gang's lifetime.
                  type: object
                  properties:
                    count: {type: integer}
                    requeueAt: {type: string}
                    reason: {type: string}
                workloads:
                  description: The top-level owners of the members.
                  type: array
                  items:
                    type: object
                    properties:
                      apiVersion: {type: string}
                      kind: {type: string}
                      name: {type: string}
                      uid: {type: string}
                conditions:
                  description: Started, Evicted and GaveUpTurn.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, lastTransitionTime, reason]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      lastTransitionTime: {type: string, format: date-time}
                      reason: {type: string, minLength: 1, maxLength: 1024}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
