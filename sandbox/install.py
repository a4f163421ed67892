"""muster, installed from its chart with Helm and run as local processes.

    with (
        ControlPlane() as control_plane,
        Installation(control_plane, {"failurePolicy": "Fail"}, replicas=2) as muster,
    ):
        muster.wait_for_leader().kill()

The Deployment's pods stay Pending, so they use no node capacity. `Replica` processes run instead, with the
same command, environment and RBAC.
"""

import concurrent.futures
import contextlib
import json
import secrets
import threading

from sandbox import manifests
from sandbox.api import TRANSIENT_ERRORS, ApiError, wait_until
from sandbox.binaries import ROOT
from sandbox.container import Container
from sandbox.process import find_free_port
from sandbox.replica import Replica
from sandbox.service import ServiceProxy

CHART = ROOT / "charts" / "muster"
NAME = "muster"
NAMESPACE = "muster-system"
PROBE_NAMESPACE = "muster-probe"


class Installation:
    """A context manager that installs the chart and waits until the API server calls muster's webhooks.

    values        chart values, merged over the image and Service port that the sandbox sets
    replicas      the number of replicas to start concurrently; 0 starts none and skips the wait
    direct        whether the single replica listens on the cluster IP itself, without a `ServiceProxy`
    helm          the Helm major version, 3 or 4
    server, env   for each replica: an alternative API server URL, and extra environment variables
    source        the checkout that provides the chart and the code
    probe_labels  the labels that a namespace and a pod need to match the selectors in `values`

    The attribute `replicas` lists every `Replica` created, including stopped ones. `user` is muster's
    name in the audit log. Exiting the context kills the replicas; `uninstall_release` removes the release.
    """

    def __init__(
        self,
        control_plane,
        values=None,
        *,
        replicas=1,
        direct=False,
        helm=4,
        server=None,
        env=None,
        source=ROOT,
        probe_labels=None,
    ):
        self.control_plane, self.api = control_plane, control_plane.api.with_namespace(NAMESPACE)
        self.port = find_free_port()
        required_values = {"image": {"repository": "muster"}, "service": {"port": self.port}}
        self.values = _merge_values(required_values, values or {})
        self.replicas, self.source = [], source
        self._replica_count, self._direct, self._helm_version, self._probe_labels = (
            replicas,
            direct,
            helm,
            probe_labels,
        )
        self._replica_options = {"server": server, "env": env}
        self._proxy, self._closed = None, threading.Event()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self._install_release()
            for replica in [self.start_replica(wait=False) for _ in range(self._replica_count)]:
                self._wait_until_routed(replica)
            if self._replica_count:
                self.wait_for_webhook()
                self.wait_for_leader()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for replica in self.replicas:
            replica.kill()
        if self._proxy and not self._closed.is_set():
            self._proxy.close()
        self._closed.set()

    def list_live_replicas(self):
        return [replica for replica in self.replicas if replica.alive]

    def read_logs(self):
        return "".join(replica.read_logs() for replica in self.replicas)

    def start_replica(self, wait=True, **options):
        """Start a replica from the current Deployment. `options` may override `server` and `env`."""
        template = self.api.get("Deployment", NAME)["spec"]["template"]
        container = Container(self.control_plane, NAMESPACE, f"{NAME}-{secrets.token_hex(3)}", template)
        address = (self.cluster_ip, self.port) if self._direct else ("127.0.0.1", find_free_port())
        options = self._replica_options | options
        options["env"] = {"PYTHONPATH": str(self.source)} | (options["env"] or {})
        replica = Replica(container, *address, **options)
        replica.start(wait=False)
        self.replicas.append(replica)
        if self._proxy:
            self._proxy.add(replica)
        if wait:
            self._wait_until_routed(replica)
        return replica

    def wait_for_leader(self, timeout=40):
        """Wait until a running or paused replica holds the Lease, and return that replica."""

        def find_lease_holder():
            identity = self.api.get("Lease", NAME).get("spec", {}).get("holderIdentity", "")
            return next(
                (replica for replica in self.list_live_replicas() if f"_{replica.pid}_" in identity), None
            )

        return wait_until(find_lease_holder, timeout, description="a leader")

    def restart_replicas(self):
        """Do a rolling restart. Unless `direct`, each new replica is ready before the old one stops."""
        for old_replica in self.list_live_replicas():
            if self._direct:
                old_replica.stop()
            self.start_replica()
            old_replica.stop()

    def wait_for_webhook(self, timeout=60):
        """Wait until the API server receives responses from both /mutate and /validate."""
        api, labels = self.control_plane.api.with_namespace(PROBE_NAMESPACE), self._probe_labels

        def probe_webhooks():
            if not api.find_object("Namespace", PROBE_NAMESPACE):
                api.create(manifests.build_namespace(PROBE_NAMESPACE, labels=labels))
            pod = api.create(manifests.build_pod(labels=labels), dry_run=True)
            assert "muster.dev/group" in pod["metadata"].get("labels", {}), "the probe pod was not mutated"
            try:
                api.create(manifests.build_pod(labels=labels, settings={"min-members": "lots"}), dry_run=True)
            except ApiError as error:
                if "denied the request" in error.message:
                    return True
                raise
            raise AssertionError("the probe pod with an invalid min-members was not denied")

        wait_until(probe_webhooks, timeout, description="the API server to call muster")

    def upgrade_release(self, values=None, *, restart=True):
        """Run `helm upgrade` with `values` merged over the current ones; if `restart`, restart replicas."""
        self.values = _merge_values(self.values, values or {})
        self._deploy_chart("upgrade")
        if restart:
            self.restart_replicas()

    def uninstall_release(self):
        """Run `helm uninstall` and return the pre-delete hook's log. The replicas stop after the hook."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            helm_future = pool.submit(self.run_helm, "uninstall", NAME, "--timeout=90s")

            def list_hook_pods():
                pods = self.api.list("Pod", labels="job-name", fields="status.phase=Pending")
                if not pods and helm_future.done():
                    raise RuntimeError(f"Helm ran no hook: {helm_future.result().stdout}")
                return pods

            pod = wait_until(list_hook_pods, 60, description="the pre-delete hook's pod")[0]
            hook = Container(self.control_plane, NAMESPACE, pod["metadata"]["name"], pod)
            exit_code = hook.run(env={"PYTHONPATH": str(self.source)}).wait(60)
            self.api.patch_status(pod, {"phase": "Failed" if exit_code else "Succeeded"})
            if exit_code:
                # Ends Helm's wait, which would otherwise last through the Job's retries.
                self.api.patch("Job", {"spec": {"backoffLimit": 0}}, pod["metadata"]["labels"]["job-name"])
                raise RuntimeError(f"the pre-delete hook exited with {exit_code}:\n{hook.log.read_text()}")
            helm_future.result()
        self.close()
        return hook.log.read_text()

    def run_helm(self, *args, **options):
        """Run Helm in muster's namespace."""
        return self.control_plane.run_helm(
            *args, f"--namespace={NAMESPACE}", version=self._helm_version, **options
        )

    def _deploy_chart(self, subcommand):
        chart = self.source / CHART.relative_to(ROOT)
        self.notes = self.run_helm(
            subcommand, NAME, chart, "--values=-", input=json.dumps(self.values)
        ).stdout

    def _install_release(self):
        if not self.api.find_object("Namespace", NAMESPACE):
            restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
            self.api.create(
                manifests.build_namespace(NAMESPACE, enabled=False, pool="none", labels=restricted)
            )
        self._deploy_chart("install")
        self.control_plane.restart_controller_manager()
        self.cluster_ip = self.api.get("Service", NAME)["spec"]["clusterIP"]
        service_account = self.api.get("Deployment", NAME)["spec"]["template"]["spec"]["serviceAccountName"]
        self.user = f"system:serviceaccount:{NAMESPACE}:{service_account}"
        if not self._direct:
            self._proxy = ServiceProxy(self.cluster_ip, self.port)
        threading.Thread(target=self._sync_volumes, name="volumes", daemon=True).start()

    def _wait_until_routed(self, replica):
        replica.wait_until_ready()
        if self._proxy:
            wait_until(
                lambda: self._proxy.has_endpoint(replica),
                description=f"the Service to include {replica.name}",
            )

    def _sync_volumes(self):
        while not self._closed.wait(1):
            for replica in self.list_live_replicas():
                with contextlib.suppress(*TRANSIENT_ERRORS, KeyError, OSError):
                    replica.container.sync_volumes()


def _merge_values(base, overrides):
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_values(base[key], value) if is_nested else value
    return merged
