"""Reporting of attempts: log lines, Events, metrics and the dashboard's queries."""

import contextlib
import json
import math
import re

import urllib3

from sandbox import binaries, manifests
from sandbox.api import wait_until
from sandbox.install import CHART
from sandbox.manifests import GPU
from sandbox.process import Process, find_free_port
from tests.cluster.gangs import ALL_MEMBERS, build_gang_job, wait_for_outcomes
from tests.cluster.preemption import (
    build_urgent_job,
    start_workload,
)


@contextlib.contextmanager
def run_prometheus(directory, replica):
    """Scrape `replica` and yield a query function.

    The target has a `namespace` label, as it does under the Prometheus Operator.
    """
    target = {"targets": [f"{replica.host}:{replica.metrics_port}"], "labels": {"namespace": "muster-system"}}
    scrape_config = {"job_name": "muster", "scrape_interval": "1s", "static_configs": [target]}
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape_config]}))
    address = f"127.0.0.1:{find_free_port()}"
    process = Process(
        [binaries.get_program_path("prometheus"), f"--web.listen-address={address}"],
        directory / "log",
        cwd=directory,
    )

    def run_query(expression):
        process.check_running()
        response = urllib3.request("GET", f"http://{address}/api/v1/query", fields={"query": expression})
        assert response.status == 200, response.data
        return [(series["metric"], float(series["value"][1])) for series in response.json()["data"]["result"]]

    try:
        yield run_query
    finally:
        process.kill()


def test_outcome_is_reported_once_and_outlives_workload(namespace, muster):
    namespace.add_nodes(gpus=8)
    zero_ttl = {"ttlSecondsAfterFinished": 0}
    job = namespace.create(
        manifests.build_job("train", 2, gpus=2, settings=ALL_MEMBERS, run_seconds=1, spec=zero_ttl)
    )
    namespace.create(manifests.build_job("fails", gpus=1, run_seconds=0, exit_code=1, backoff_limit=0))
    namespace.create(manifests.build_pod("bare", gpus=1, run_seconds=0))
    namespace.create(manifests.build_job("plain", run_seconds=0))

    event = namespace.wait_for_event(job, "AttemptEnded")
    assert re.fullmatch(rf"Succeeded: Job train, 4 {GPU}, waited \w+, ran \w+", event["message"])
    wait_until(lambda: not namespace.api.find_object(job) and not namespace.find_gang(job))
    assert wait_for_outcomes(muster, namespace, 4) == [
        ("Job/fails", "Failed", f"1 {GPU}"),
        ("Job/plain", "Succeeded", ""),
        ("Job/train", "Succeeded", f"4 {GPU}"),
        ("Pod/bare", "Succeeded", f"1 {GPU}"),
    ]
    events = wait_until(
        lambda: namespace.list_events(reason="AttemptEnded"), predicate=lambda events: len(events) >= 3
    )
    assert sorted(event["involvedObject"]["name"] for event in events) == ["bare", "fails", "train"]
    assert muster.wait_for_leader().fetch_metric("muster_wait_seconds_count", namespace=namespace.name) == 3


def test_outcome_is_correct_when_deleted_while_leader_lags(namespace, muster):
    namespace.add_nodes(gpus=8)
    options = {"spec": {"ttlSecondsAfterFinished": 0}, "gpus": 1, "backoff_limit": 0}
    succeeding, failing, cancelled = (
        namespace.create(manifests.build_job(name, 2, settings=ALL_MEMBERS, **options))
        for name in ("succeeds", "fails", "cancelled")
    )
    bare_pod = namespace.create(manifests.build_pod("bare", gpus=1))
    for workload in (succeeding, failing, cancelled, bare_pod):
        namespace.wait_for_phase(workload, "Running")
    leader = muster.wait_for_leader()
    leader.pause_processes()
    try:
        namespace.finish_pods(succeeding)
        namespace.kubelet.finish_pod(namespace.list_pods(failing)[0], 1)
        namespace.kubelet.finish_pod(namespace.list_pods(cancelled)[0], 0)
        namespace.kubelet.finish_pod(bare_pod, 0)
        wait_until(lambda: namespace.api.find_object(bare_pod)["status"]["phase"] == "Succeeded")
        namespace.run_kubectl("delete", "pod/bare", "job/cancelled")
        wait_until(
            lambda: (
                not (namespace.list_pods() or namespace.find_gang(succeeding) or namespace.find_gang(failing))
            )
        )
    finally:
        leader.resume_processes()
    assert wait_for_outcomes(muster, namespace, 4) == [
        ("Job/cancelled", "Deleted", f"2 {GPU}"),
        ("Job/fails", "Failed", f"2 {GPU}"),
        ("Job/succeeds", "Succeeded", f"2 {GPU}"),
        ("Pod/bare", "Succeeded", f"1 {GPU}"),
    ]


def test_deleted_and_suspended_outcomes_are_reported(namespace, muster):
    namespace.add_nodes(gpus=4)
    running_job, suspended_job, queued_job = (
        namespace.create(manifests.build_job(name, 2, gpus=1, settings=ALL_MEMBERS))
        for name in ("runs", "paused", "waits")
    )
    for job, phase in ((running_job, "Running"), (suspended_job, "Running"), (queued_job, "Queued")):
        namespace.wait_for_phase(job, phase)
    namespace.run_kubectl("delete", "job", "waits", "runs")
    namespace.api.patch(suspended_job, {"spec": {"suspend": True}})

    assert wait_for_outcomes(muster, namespace, 3) == [
        ("Job/paused", "Suspended", f"2 {GPU}"),
        ("Job/runs", "Deleted", f"2 {GPU}"),
        ("Job/waits", "Deleted", f"2 {GPU}"),
    ]
    namespace.wait_for_event(running_job, "AttemptEnded", "Deleted: Job runs")
    assert namespace.list_events(queued_job, "AttemptEnded") == []


def test_each_preemption_has_its_own_event(namespace):
    namespace.add_nodes(gpus=2)
    victim = namespace.create(build_gang_job("victim", 2))
    for index in range(2):
        namespace.wait_for_phase(victim, "Running")
        namespace.finish_pods(start_workload(namespace, build_urgent_job(namespace, name=f"urgent-{index}")))
    namespace.wait_for_phase(victim, "Running")
    wait_until(
        lambda: [event["message"] for event in namespace.list_events(victim, "Evicted")],
        5,
        predicate=lambda messages: ["Preempted" in message for message in messages] == [True, True],
    )


def test_metrics_are_correct_and_dashboard_has_data(namespace, muster, tmp_path):
    replica, device = muster.wait_for_leader(), f"example.com/{namespace.name}"
    namespace.add_nodes(resources={device: 8})

    def create_job(name, amount, resource=device, **settings):
        manifest = manifests.build_job(name, 2, settings=ALL_MEMBERS | settings)
        manifest["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {resource: amount}}
        return namespace.create(manifest)

    namespace.wait_for_phase(create_job("runs", 2), "Running")
    with run_prometheus(tmp_path, replica) as run_query:
        wait_until(lambda: run_query(f'muster_evictions_total{{exported_namespace="{namespace.name}"}}'))
        namespace.wait_for_phase(create_job("overruns", 1, **{"time-limit": "1s"}), "Inactive")
        create_job("waits", 3)
        create_job("unknown-resource", 1, "example.com/no-node-has-this")

        def fetch_metric_values():
            namespace_label = {"namespace": namespace.name}
            return [
                replica.fetch_metric("muster_devices_allocatable", resource=device),
                replica.fetch_metric("muster_devices_used", resource=device, **namespace_label),
                replica.fetch_metric("muster_devices_waiting", resource=device, **namespace_label),
                replica.fetch_metric("muster_devices_waiting", resource="_other", **namespace_label),
                replica.fetch_metric("muster_devices_reserved_idle", resource=device),
                replica.fetch_metric("muster_evictions_total", reason="TimeLimitExceeded", **namespace_label),
            ]

        wait_until(fetch_metric_values, predicate=lambda values: values == [8, 4, 6, 2, 4, 1])
        assert wait_for_outcomes(muster, namespace, 1) == [
            ("Job/overruns", "TimeLimitExceeded", f"2 {device}")
        ]

        dashboard = json.loads((CHART / "dashboards/muster.json").read_text())
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            expression = target["expr"].replace("$resource", device).replace("$__rate_interval", "1m")
            legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))

            def has_data(series, legend=legend):
                return any(
                    0 < value < math.inf
                    and legend <= labels.keys()
                    and labels.get("namespace") in (None, namespace.name)
                    for labels, value in series
                )

            wait_until(
                lambda expression=expression: run_query(expression),
                predicate=has_data,
                description=expression,
            )
        variable = dashboard["templating"]["list"][1]["query"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
        assert device in [labels[label] for labels, _ in run_query(metric)]
