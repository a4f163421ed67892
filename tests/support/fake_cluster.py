"""The real controller, run one step at a time against a `FakeApi` with a fake clock.

    with FakeCluster(node_count=2, gpus=4) as cluster:
        key = cluster.submit_workload(build_job("train", 8, gpus=1, settings={"min-members": "all"}))
        cluster.step()
        assert cluster.sync_status(key).phase == "Running"

Tests change only API objects. They may read `cluster.manager`, but must not modify its store.
The manager's work queue and timers do not run: a group is reconciled only when a test asks for it.
"""

import json
import logging
from collections import Counter
from contextlib import contextmanager
from math import inf

import gevent
import jsonpatch
import msgspec

from sandbox.manifests import build_namespace, build_node
from tests.support.fake_api import FakeApi, FakeClient, ObjectId, format_time
from tests.support.fake_controllers import (
    FakeDisruptionController,
    FakeJobController,
    FakeKubelet,
    FakeKubeScheduler,
    FakeReplicaSetController,
    build_owned_pod,
    get_uid,
)
from webhook.admission.mutate import mutate_object
from webhook.admission.review import AdmissionRequest, GroupVersionKind
from webhook.api import gang, names
from webhook.api.namespaces import parse_namespace
from webhook.api.policy import parse_policy
from webhook.api.workloads import parse_workload, resolve_owner_chain
from webhook.cache.driver import CyclePacer
from webhook.controller.manager import Manager
from webhook.options import Options

# As in `muster serve`. Recording the stack at each spawn makes a new leader 40% slower to start.
gevent.config.track_greenlet_tree = False

DEFAULT_NAMESPACE = "team"
START_TIME = 1_800_000_000.0
# The clock advances this much at each creation, so that the order of arrival is the order of creation.
_CREATION_SECONDS = 0.001
# A Gang that `sync_statuses` writes this often does not converge.
_MAX_GANG_WRITES = 8


class FakeCluster:
    """`policy` holds chart values. Objects are created in `DEFAULT_NAMESPACE` unless they name another."""

    def __init__(self, node_count=2, gpus=4, **policy):
        self._now, self.policy = START_TIME, parse_policy(json.dumps(policy))
        self.api = FakeApi(lambda: self._now)
        self.api.admission_hooks.append(self._mutate_object)
        self.job_controller, self.kube_scheduler = FakeJobController(self.api), FakeKubeScheduler(self.api)
        self.replica_set_controller, self.kubelet = FakeReplicaSetController(self.api), FakeKubelet(self.api)
        self.disruption_controller = FakeDisruptionController(self.api)
        # Unless this is set, an error that the controller logs fails the test.
        self.allows_logged_errors = False
        self._greenlets = []
        for index in range(node_count):
            self.add_node(f"node-{index}", gpus=gpus)
        self.replace_leader()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Stop the leader's greenlets."""
        gevent.killall(self._greenlets)
        self._greenlets.clear()

    @property
    def now(self):
        return self._now

    def advance_clock(self, seconds):
        """The leader observes all earlier changes first, since it timestamps some of them itself."""
        self.deliver_events()
        self._now += seconds

    # API objects.

    def add_node(self, name, **options):
        """`options` are those of `build_node`."""
        return self.api.create_object(build_node(name, **options))

    def set_namespace(self, name, *, enabled=True):
        """Create the namespace if it does not exist, and set whether muster is enabled in it."""
        manifest = build_namespace(name, enabled=enabled)
        if self.api.find_object(manifest) is None:
            return self.api.create_object(manifest)
        labels = {names.ENABLED: "true" if enabled else None}
        return self.api.patch_object(manifest, {"metadata": {"labels": labels}})

    def create_object(self, manifest, *, skip_admission=False):
        """Create the namespaced `manifest` with its status, if any, and its namespace if that is missing."""
        metadata = {"namespace": DEFAULT_NAMESPACE} | manifest["metadata"]
        if self.api.find_object(ObjectId("v1", "namespaces", name=metadata["namespace"])) is None:
            self.set_namespace(metadata["namespace"])
        obj = self.api.create_object(manifest | {"metadata": metadata}, skip_admission=skip_admission)
        if "status" in manifest:
            return self.api.replace_object(obj | {"status": manifest["status"]}, "status")
        return obj

    def submit_workload(self, manifest, pod_count=None):
        """Create a Job or ReplicaSet and `pod_count` of its pods, by default all. Return its group's key."""
        workload = self.create_object(manifest)
        if workload["kind"] == "Job":
            self.api.patch_status(workload, startTime=format_time(self.now))
        if pod_count is None:
            pod_count = self._parse_workload(workload).pod_counts.size
        self.create_pods(workload, pod_count)
        return self.get_group_key(workload)

    def create_pods(self, owner, count=1, *, labels=None):
        """Create `count` pods from the template of `owner`, as its controller would."""
        return [self.api.create_object(build_owned_pod(owner, labels)) for _ in range(count)]

    def remove_pod(self, pod):
        """Delete `pod` with no grace period."""
        self.api.delete_object(pod, grace_seconds=0)

    def list_pods(self, key):
        """Return the pods that are labelled with the group, in order of creation."""
        return self.api.list_objects("v1", "pods", key.namespace, labelSelector=f"{names.GROUP}={key.name}")

    def find_gang(self, key):
        """Return the stored Gang, parsed, or None."""
        obj = self.api.find_object(get_gang_id(key))
        return obj and gang.parse_gang(msgspec.json.encode(obj))

    def patch_gang(self, key, **spec):
        self.api.patch_object(get_gang_id(key), {"spec": spec})

    def delete_gang(self, key):
        self.api.delete_object(get_gang_id(key))

    # The leader.

    def replace_leader(self):
        """Start a new `Manager`, which knows only what the API stores."""
        self.close()
        self.client = FakeClient(self.api)
        self.manager = Manager(
            self.client, _build_options(self.policy), clock=self.api.clock, get_jitter=lambda: 0
        )
        # By group: when the limiter allows the write of its outdated status.
        self._delayed_writes = {}
        schedule_write = self.manager.limiter.schedule_write

        def record_write_time(update):
            write_at = schedule_write(update)
            if update.now < write_at and update.status != update.state.status:
                self._delayed_writes[update.state.key] = write_at
            return write_at

        self.manager.limiter.schedule_write = record_write_time
        with self._fail_on_logged_errors():
            self.manager.load_state(self._start_informer)

    def deliver_events(self):
        """Bring the leader's caches up to date. Every method that runs or reads the leader does so first."""
        with self._fail_on_logged_errors():
            self.api.deliver_events()

    def get_group_key(self, obj):
        """Return the key of the group to which the leader assigns the pod or workload `obj`."""
        self.deliver_events()
        index = self.manager.store.index
        return (index.members if obj["kind"] == "Pod" else index.templates).key_by_uid[get_uid(obj)]

    def get_state(self, key):
        self.deliver_events()
        return self.manager.store.get_state(key)

    def run_cycle(self, pacer=None):
        """Run a scheduling cycle if one is due. Return the last `CycleResult`, or None if it was aborted."""
        with self._fail_on_logged_errors():
            self.api.deliver_events()
            is_complete = self.manager.driver.run_cycle(pacer or CyclePacer())
        return self.manager.scheduler.last_result if is_complete else None

    def sync_status(self, key, after_seconds=0):
        """Like `sync_statuses`, for one group."""
        return self.sync_statuses([key], after_seconds)[0]

    def sync_statuses(self, keys, after_seconds=0):
        """Write only the Gangs of `keys` until they are current, and return their statuses, or None.

        The clock advances by `after_seconds`, and then by as much as the write limiter delays the writes.
        """
        self.advance_clock(after_seconds)
        has_granted_positions, write_counts = False, Counter()
        while True:
            change_count, self._delayed_writes = len(self.api.changes), {}
            for key in keys:
                self.run_cycle()
                with self._fail_on_logged_errors():
                    self.manager.status_writer.sync_gang(key)
            if changes := self.api.changes[change_count:]:
                write_counts.update(change.target for change in changes)
                assert max(write_counts.values()) < _MAX_GANG_WRITES, f"a Gang is unstable: {write_counts}"
                continue
            if (write_at := min(self._delayed_writes.values(), default=inf)) < inf:
                self._now = write_at
            elif self._delayed_writes and not has_granted_positions:
                self.grant_position_writes()
                has_granted_positions = True
            else:
                return [stored and stored.status for stored in map(self.find_gang, keys)]

    def grant_position_writes(self):
        """Update the estimates and begin a round of position writes. Return the keys of its groups."""
        self.run_cycle()
        return self.manager.limiter.grant_position_writes(self.now, lambda: None)

    def reconcile(self, key, *, crash_after=None):
        """Run a cycle and one full reconcile of the group. The clock does not advance.

        The leader crashes if it attempts more than `crash_after` writes, and is then replaced. To count
        writes across several reconciles, set `client.writes_until_crash` instead.
        """
        self.run_cycle()
        if crash_after is not None:
            self.client.writes_until_crash = crash_after
        with self._fail_on_logged_errors():
            self.manager.gang_controller.process_group(key)
        if crash_after is not None:
            self.client.writes_until_crash = None
        if self.client.has_crashed:
            self.replace_leader()

    def reconcile_all(self):
        self.grant_position_writes()
        for key in sorted(self.manager.store.list_group_keys()):
            self.reconcile(key)
        if self.manager.checkpointer:
            self.manager.checkpointer.save_usage()

    def step(self, seconds=1):
        """Run every component once, in the order in which a new pod reaches them, and advance the clock."""
        self.job_controller.sync_all()
        self.replica_set_controller.sync_all()
        self.disruption_controller.sync_all()
        self.reconcile_all()
        self.kube_scheduler.sync_all()
        self.kubelet.sync_all()
        self.advance_clock(seconds)

    def list_events(self, obj, reason):
        """Send the leader's pending Events, and return those on `obj` that have `reason`."""
        sender = gevent.spawn(self.manager.events.run)
        gevent.idle()
        sender.kill()
        return [
            event
            for event in self.api.list_objects("v1", "events")
            if (event["involvedObject"]["uid"], event["reason"]) == (get_uid(obj), reason)
        ]

    def _start_informer(self, run_informer):
        """Informers list one at a time, since concurrent lists would interleave by real time."""
        self._greenlets.append(gevent.spawn(run_informer))
        run_informer.__self__.has_synced.wait()

    @contextmanager
    def _fail_on_logged_errors(self):
        """The controller logs unexpected exceptions instead of raising them."""
        record_count = len(_ERROR_LOG.records)
        yield
        for record in () if self.allows_logged_errors else _ERROR_LOG.records[record_count:]:
            cause = record.exc_info[1] if record.exc_info else None
            raise AssertionError(f"the controller logged an error: {record.getMessage()}") from cause

    # Admission.

    def _mutate_object(self, obj):
        """Apply the real mutating webhook to `obj`."""
        if (obj["apiVersion"], obj["kind"]) not in self.policy.kinds:
            return
        self._now += _CREATION_SECONDS
        group, _, version = obj["apiVersion"].rpartition("/")
        request = AdmissionRequest(
            uid="review",
            kind=GroupVersionKind(obj["kind"], version, group),
            operation="CREATE",
            namespace=obj["metadata"]["namespace"],
            object=msgspec.Raw(msgspec.json.encode(obj)),
        )
        response = mutate_object(request, self, self.policy, self.now)
        jsonpatch.apply_patch(obj, response.patch, in_place=True)

    def get_namespace_and_owners(self, namespace, owner):
        """The webhook's `Lister`."""

        def find_owner(kind, reference):
            obj = self.api.find_object(ObjectId(kind.api_version, kind.plural, namespace, reference.name))
            return self._parse_workload(obj) if obj and get_uid(obj) == reference.uid else None

        raw = msgspec.json.encode(self.api.get_object(ObjectId("v1", "namespaces", name=namespace)))
        return parse_namespace(raw, self.policy), resolve_owner_chain(owner, self.policy, find_owner)

    def _parse_workload(self, obj):
        return parse_workload(self.policy.kinds[obj["apiVersion"], obj["kind"]], obj)


class _ErrorLog(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []

    def emit(self, record):
        self.records.append(record)


_ERROR_LOG = _ErrorLog()
logging.getLogger("webhook").addHandler(_ERROR_LOG)


def get_gang_id(key):
    return ObjectId(gang.API_VERSION, "gangs", key.namespace, key.name)


def is_gated(pod):
    """Return whether `pod` has muster's scheduling gate."""
    return {"name": names.GATE} in pod["spec"].get("schedulingGates", ())


def _build_options(policy):
    """The manager reads only `namespace`, `name`, `follow_registration`, `sweep_interval` and `policy`."""
    return Options(
        host="",
        port=0,
        metrics_port=0,
        workers=0,
        drain=0,
        in_cluster=True,
        kubeconfig=None,
        namespace="muster-system",
        name="muster",
        follow_registration=False,
        sweep_interval=600,
        cert_dir=None,
        client_ca=None,
        ca_lifetime=0,
        cert_lifetime=0,
        policy=policy,
    )
