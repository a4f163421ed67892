"""Fixtures for tests on a real control plane.

Most tests use `namespace` (see `sandbox.namespace`), on the control plane and muster installation that one
pytest process shares. A test that stops, reconfigures or uninstalls either uses `cluster_factory`.
A 403 response or a traceback in muster's log fails the test, unless `muster_log.allow_pattern` matches it.
"""

import contextlib
import re

import pytest

from sandbox import crds, manifests
from sandbox.api import wait_until
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet
from sandbox.namespace import NamespaceFixture

LOG_ERROR_PATTERN = re.compile(
    r"Traceback \(most recent|is forbidden: User|(?<![\w.,:-])403(?![\w.-])|\":\s?403\b"
)


class MusterLog:
    """The log output of the watched installations during one test."""

    def __init__(self):
        self._installations, self._start_offsets = [], {}
        # A create in a finished test's terminating namespace, or over a quota, also returns 403.
        self._allowed_patterns = ["being terminated", "NamespaceTerminating", "exceeded quota"]

    def watch_installation(self, installation):
        self._installations.append(installation)
        self._start_offsets |= {replica: len(replica.read_logs()) for replica in installation.replicas}

    def allow_pattern(self, pattern):
        """Do not fail the test on log lines that match the regular expression `pattern`."""
        self._allowed_patterns.append(pattern)

    def expect_uninstall(self):
        """Allow RBAC errors from now on, because Helm deletes muster's RBAC before its pods stop."""
        assert not self.list_errors()
        self.allow_pattern("is forbidden: User")

    def list_lines(self):
        replicas = [replica for installation in self._installations for replica in installation.replicas]
        return [
            f"{replica.name} {line}"
            for replica in replicas
            for line in replica.read_logs()[self._start_offsets.get(replica, 0) :].splitlines()
        ]

    def list_errors(self):
        allowed = re.compile("|".join(self._allowed_patterns))
        return [
            line for line in self.list_lines() if LOG_ERROR_PATTERN.search(line) and not allowed.search(line)
        ]


class DedicatedCluster:
    """A control plane and fake kubelet that are not shared. muster is not installed initially."""

    def __init__(self, stack, log, **options):
        self._stack, self._log = stack, log
        self.control_plane = stack.enter_context(ControlPlane(**options))
        self.api = self.control_plane.api
        self.kubelet = stack.enter_context(FakeKubelet(self.api))

    def install_muster(self, values=None, **options):
        """Return a running `Installation`, passing it the chart `values` and `options`."""
        installation = Installation(self.control_plane, values, **options)
        self._log.watch_installation(installation)
        return self._stack.enter_context(installation)

    def create_namespace(self, **options):
        return NamespaceFixture(self.control_plane, self.kubelet, **options)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    log = item.funcargs.get("muster_log") or MusterLog()
    try:
        result = yield
    finally:
        item.add_report_section("call", "muster", "\n".join(log.list_lines()[-60:]))
    if errors := log.list_errors():
        pytest.fail("muster logged errors:\n" + "\n".join(errors[:10]), pytrace=False)
    return result


@pytest.fixture
def muster_log():
    return MusterLog()


@pytest.fixture(scope="session")
def control_plane():
    """The shared control plane, with an audit log and the CRDs of all foreign kinds."""
    with ControlPlane(audit=True) as control_plane:
        crds.install_crds(control_plane.api)
        yield control_plane


@pytest.fixture(scope="session")
def kubelet(control_plane):
    with FakeKubelet(control_plane.api) as kubelet:
        yield kubelet


@pytest.fixture(scope="session")
def shared_installation(control_plane):
    installation = Installation(control_plane, direct=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(installation)
        except Exception as error:
            error.add_note(installation.read_logs()[-8000:])
            raise
        yield installation


@pytest.fixture
def muster(shared_installation, muster_log):
    """The shared `Installation`: default values and one replica. Tests must not modify it."""
    muster_log.watch_installation(shared_installation)
    return shared_installation


@pytest.fixture
def namespace(control_plane, kubelet, muster):
    """A new namespace with muster enabled and a private node pool, which is initially empty."""
    with contextlib.closing(NamespaceFixture(control_plane, kubelet)) as namespace:
        yield namespace


@pytest.fixture
def cluster_factory(muster_log):
    """A function from `ControlPlane` options to a `DedicatedCluster`, without the CRDs of foreign kinds.

    cluster = cluster_factory()
    muster = cluster.install_muster(replicas=2)
    namespace = cluster.create_namespace()
    """
    with contextlib.ExitStack() as stack:
        yield lambda **options: DedicatedCluster(stack, muster_log, **options)


@pytest.fixture(scope="module")
def module_cluster_factory():
    """A module-scoped `cluster_factory`. Each test must call `muster_log.watch_installation` itself."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: DedicatedCluster(stack, MusterLog(), **options)


@pytest.fixture
def priority_class_factory(namespace):
    """A function that creates a high PriorityClass with `preemption_policy` and returns its name."""

    def create_priority_class(preemption_policy):
        kind = ("scheduling.k8s.io/v1", "PriorityClass")
        namespace.create(
            manifests.build_object(*kind, namespace.name, value=1000, preemptionPolicy=preemption_policy)
        )
        wait_until(lambda: namespace.create(manifests.build_pod(priority_class=namespace.name), dry_run=True))
        return namespace.name

    yield create_priority_class
    namespace.api.delete("PriorityClass", namespace.name)


@pytest.fixture
def cluster_object_factory(namespace):
    """A function that creates a cluster-scoped object, which is deleted after the test."""
    objects = []
    yield lambda manifest: objects.append(namespace.create(manifest))
    for obj in objects:
        namespace.api.delete(obj)
