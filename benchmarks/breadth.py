"""Latency of each kind's admission, of `muster review` and of startup, with one request at a time.

muster runs against a real API server, so an uncached owner costs real lookups. Every response is checked.
"""

import argparse
import copy
import json
import subprocess
import time
from statistics import median

import yaml

from benchmarks import reviews
from benchmarks.admission_client import AdmissionClient, encode_review
from benchmarks.report import Report, compute_percentile
from sandbox import crds, manifests, program
from sandbox.api import wait_until
from sandbox.container import MUSTER_EXECUTABLE
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.namespace import GROUP_SIZE_KEY
from tests.kinds import children
from tests.kinds.cases import CASES, Case

NAMESPACE = "bench"
WARM_REQUESTS_PER_OWNER = 10
KIND_CASES = [
    Case(manifests.build_pod("pod"), 1, 1),
    Case(manifests.build_job("job", 4), 4, 1),
    Case(manifests.build_cronjob("cronjob", 4), 4, 1),
    Case(manifests.build_deployment("deployment", 4), 4, 1),
    Case(manifests.build_replicaset("replicaset", 4), 4, 1),
    Case(manifests.build_statefulset("statefulset", 4), 4, 1),
    *(
        CASES[name]
        for name in ("jobset", "trainjob", "lws", "pytorch", "tensorflow", "xgboost", "jax", "mpi")
    ),
    *(CASES[name] for name in ("ray", "rayjob", "rayservice", "spark", "argo")),
]
ROW_FORMAT = "  {:<20}{:>12}{:>12}{:>12}{:>12}"


def build_cronjob_jobs(cronjob):
    job = manifests.build_object("batch/v1", "Job", "job", **cronjob["spec"]["jobTemplate"])
    return [children.with_owner(cronjob, job, "-1")]


CONTROLLERS = children.BUILT_IN_CONTROLLERS | children.OPERATORS | {"CronJob": build_cronjob_jobs}


def copy_manifest(manifest, index):
    """Return a copy of `manifest` in `NAMESPACE`, named after its kind and `index`."""
    obj = copy.deepcopy(manifest)
    obj["metadata"] |= {"name": f"{obj['kind'].lower()}-{index}", "namespace": NAMESPACE}
    return obj


def create_owner_chain(api, obj):
    """Create `obj` and the intermediate owners of its first pod. Return that pod without creating it."""
    while obj["kind"] != "Pod":
        obj = CONTROLLERS[obj["kind"]](api.create(obj))[0]
    obj["metadata"]["namespace"] = NAMESPACE
    return obj


def measure_kinds(report, api, client, sample_count):
    report.start_section(f"Latency in ms of pod mutation ({sample_count} new owners) and workload validation")
    print(ROW_FORMAT.format("", "cold median", "warm median", "warm p99", "validation"))
    failed_kinds = set()
    for case in KIND_CASES:
        cold_ms, warm_ms, validation_ms = [], [], []
        for index in range(sample_count):
            workload = copy_manifest(case.manifest, index)
            pod = create_owner_chain(api, workload)
            body = encode_review(pod)
            mutations = [client.send_review("/mutate", body) for _ in range(1 + WARM_REQUESTS_PER_OWNER)]
            validation = client.send_review("/validate", encode_review(workload))
            sizes = {mutation.compute_patched_labels(pod).get(GROUP_SIZE_KEY) for mutation in mutations}
            if sizes != {str(case.size)} or not validation.response["allowed"]:
                failed_kinds.add(workload["kind"])
            cold_ms.append(mutations[0].latency_ms)
            warm_ms += [mutation.latency_ms for mutation in mutations[1:]]
            validation_ms.append(validation.latency_ms)
        values = median(cold_ms), median(warm_ms), compute_percentile(warm_ms, 99), median(validation_ms)
        print(ROW_FORMAT.format(case.manifest["kind"], *(f"{value:.2f}" for value in values)))
    report.record_check(
        "every group size is correct and every workload is allowed", not failed_kinds, sorted(failed_kinds)
    )


def measure_provisioning(report, api, client, sample_count):
    report.start_section("ProvisioningRequest validation, median")
    names = [f"template-{index}" for index in range(32)]
    for name in names:
        api.create(manifests.build_pod_template(name, gpus=1))

    def validate_request(template_names):
        request = manifests.build_provisioning_request("request", template_names, namespace=NAMESPACE)
        return client.send_review("/validate", encode_review(request))

    all_results = []
    for pod_set_count in (1, len(names)):
        results = [validate_request(names[:pod_set_count]) for _ in range(sample_count)]
        latency_ms = median(result.latency_ms for result in results)
        report.print_measurement(f"pod sets: {pod_set_count}", latency_ms, "ms")
        all_results += results
    report.record_check("allowed", all(result.response["allowed"] for result in all_results))
    is_allowed = validate_request([*names[:-1], "missing"]).response["allowed"]
    report.record_check("denied when a template is missing", not is_allowed)


def measure_large_pod(report, api, client, sample_count):
    pod = reviews.build_pod(env_count=28_000)
    job = api.create(manifests.build_job(reviews.JOB_NAME, reviews.GROUP_SIZE))
    pod["metadata"] |= {"namespace": NAMESPACE, "ownerReferences": [manifests.build_owner_reference(job)]}
    body = encode_review(pod)
    report.start_section(f"A pod of {len(body) / 2**20:.1f} MiB, median")
    results = [client.send_review("/mutate", body) for _ in range(sample_count)]
    report.print_measurement("mutation", median(result.latency_ms for result in results), "ms")
    size = results[0].compute_patched_labels(pod).get(GROUP_SIZE_KEY)
    report.record_check("the group size is correct", size == str(reviews.GROUP_SIZE))


def measure_review_command(report, directory, max_manifest_count):
    report.start_section("muster review, on YAML manifests that cycle through all kinds")
    for manifest_count in (1, max_manifest_count):
        manifest_file = directory / "manifests.yaml"
        cases = [KIND_CASES[(index + 1) % len(KIND_CASES)] for index in range(manifest_count)]
        objects = (copy_manifest(case.manifest, index) for index, case in enumerate(cases))
        manifest_file.write_text(yaml.dump_all(objects, Dumper=yaml.CSafeDumper))
        command = [MUSTER_EXECUTABLE, "review", "-o", "json", manifest_file]
        start = time.monotonic()
        process = subprocess.run(command, capture_output=True, text=True)
        report.print_measurement(f"manifests: {manifest_count:,}", time.monotonic() - start, "s")
        sizes = None if process.returncode else [row["size"] for row in json.loads(process.stdout)]
        expected_sizes = [case.size for case in cases]
        report.record_check("  every group size is correct", sizes == expected_sizes, process.stderr[-500:])


def measure_startup(report, replica):
    report.start_section("Startup in a cluster, median of 3")

    def is_ready():
        replica.process.check_running()
        return replica.is_ready()

    durations = []
    for _ in range(3):
        replica.kill()
        replica.start(wait=False)
        start = time.monotonic()
        wait_until(is_ready, 60, description="readiness", interval=0.02)
        durations.append(time.monotonic() - start)
    report.print_measurement("until /readyz passes", median(durations), "s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--manifests", type=int, default=5000, help="input size of the larger muster review")
    options = parser.parse_args()
    if min(options.samples, options.manifests) < 1:
        parser.error("--samples and --manifests must be at least 1")
    report = Report()
    with ControlPlane(scheduler=False, controller_manager=False) as control_plane:
        api = control_plane.api.with_namespace(NAMESPACE)
        crds.install_crds(control_plane.api)
        api.create(manifests.build_namespace(NAMESPACE))
        with Installation(control_plane, direct=True) as muster:
            replica = muster.wait_for_leader()
            for measure in (measure_kinds, measure_provisioning, measure_large_pod):
                measure(report, api, AdmissionClient(muster, replica), options.samples)
            measure_review_command(report, control_plane.directory, options.manifests)
            measure_startup(report, replica)
            report.check_logs(muster)
    return report.exit_code


if __name__ == "__main__":
    program.run_main(main)
