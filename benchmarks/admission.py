"""Admission throughput and latency of muster and of the minimal Flask webhook in `baseline.py`.

Both servers are pinned to the same core and wrk to another, over TLS on loopback. Rounds alternate between
the servers and the median is reported, which cancels drift in machine speed. Compare ratios, not rates.
"""

import argparse
import base64
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPSConnection
from pathlib import Path
from statistics import median

import jsonpatch
import yaml

from benchmarks import reviews
from benchmarks.report import format_target
from sandbox.binaries import ROOT
from sandbox.process import find_free_port

MUSTER_EXECUTABLE = Path(sysconfig.get_path("scripts"), "muster")
WRK_SCRIPT = Path(__file__).resolve().with_suffix(".lua")
SERVER_CORE_INDEX, WRK_CORE_INDEX = 0, -1
CONNECTION_COUNT = 16
# The minimum throughput as a multiple of the baseline's, by review size in bytes.
MIN_SPEEDUPS = {8_500: 4.5, 92_000: 20}
MAX_P99_MS = 5
ROW_FORMAT = "{:<38}{:>10}{:>10}{:>8}   {}"


@dataclass
class Server:
    name: str
    port: int
    ca_file: Path

    def verify_response(self, review_file):
        """Post `review_file` once, and exit unless the patch sets the expected labels and annotation."""
        context, review = ssl.create_default_context(cafile=self.ca_file), review_file.read_bytes()
        with closing(HTTPSConnection("127.0.0.1", self.port, context=context, timeout=30)) as connection:
            connection.request("POST", "/mutate", review, {"Content-Type": "application/json"})
            http_response = connection.getresponse()
            body = http_response.read()
        if http_response.status != 200 or b'"patch"' not in body:
            sys.exit(f"{self.name} returned no patch: status {http_response.status}, body {body!r}")
        request, response = json.loads(review)["request"], json.loads(body)["response"]
        patch = json.loads(base64.b64decode(response["patch"]))
        metadata = jsonpatch.apply_patch(request["object"], patch)["metadata"]
        if not (
            response["allowed"]
            and response["uid"] == request["uid"]
            and metadata["labels"].get("muster.dev/group", "").startswith(reviews.JOB_NAME)
            and metadata["labels"].get("muster.dev/group-size") == str(reviews.GROUP_SIZE)
            and "muster.dev/created-at" in metadata["annotations"]
        ):
            sys.exit(f"{self.name} returned an incorrect response: {response}, decoded patch {patch}")

    def run_load(self, review_file, connection_count, seconds):
        """Run wrk, and return its `rate` (reviews per second) and `p99_ms`. Exit if any request fails."""
        flags = ["--threads=1", f"--connections={connection_count}", f"--duration={seconds}s"]
        url = f"https://127.0.0.1:{self.port}/mutate"
        command = ["wrk", *flags, "--timeout=10s", "--script", WRK_SCRIPT, url, "--", review_file]
        output = subprocess.check_output(build_pinned_command(WRK_CORE_INDEX, command), text=True)
        result = json.loads(output.splitlines()[-1])
        if result["errors"] or not result["rate"]:
            sys.exit(f"{self.name} failed under load:\n{output}")
        # This also waits for the server to drain its request backlog before the next round.
        self.verify_response(review_file)
        return result


def build_pinned_command(core_index, command):
    """Return `command` pinned to the core at `core_index` in this process's CPU affinity set."""
    return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[core_index]), *map(str, command)]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(name, command, port, cert_directory):
    """Run `command` until the context exits. Exit with its log if it does not listen on `port`."""
    log_file = cert_directory.parent / f"{name}.log"
    # An inherited MUSTER_KUBECONFIG would connect muster to a cluster.
    env = {key: value for key, value in os.environ.items() if not key.startswith("MUSTER_")}
    with log_file.open("w") as log:
        process = subprocess.Popen(
            build_pinned_command(SERVER_CORE_INDEX, command), cwd=ROOT, env=env, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 30
        while not is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} did not start:\n{log_file.read_text()}")
            time.sleep(0.1)
        yield Server(name, port, cert_directory / "ca.crt")
    finally:
        process.terminate()
        process.wait(60)


def run_baseline(cert_directory):
    port = find_free_port()
    command = [sys.executable, "-m", "gunicorn", "benchmarks.baseline:app", f"--bind=127.0.0.1:{port}"]
    command += ["--threads=8", "--http-parser=python", "--no-control-socket"]
    command += [f"--certfile={cert_directory / 'tls.crt'}", f"--keyfile={cert_directory / 'tls.key'}"]
    return run_server("baseline", command, port, cert_directory)


def run_muster(cert_directory):
    port = find_free_port()
    objects_file = cert_directory.parent / "objects.yaml"
    objects_file.write_text(yaml.safe_dump_all(reviews.build_lookup_objects()))
    command = [MUSTER_EXECUTABLE, "serve", "--cert-dir", cert_directory, "--objects", objects_file]
    command += ["--drain=1s", f"--port={port}", f"--metrics-port={find_free_port()}"]
    return run_server("muster", command, port, cert_directory)


def measure_medians(servers, review_file, metric, connection_count, options):
    """Return each server's median of `metric` over alternating rounds, after a warm-up of 1 s."""
    for server in servers:
        server.verify_response(review_file)
        server.run_load(review_file, connection_count, 1)
    rounds = [
        [server.run_load(review_file, connection_count, options.seconds)[metric] for server in servers]
        for _ in range(options.rounds)
    ]
    return [median(samples) for samples in zip(*rounds, strict=True)]


def compare_servers(servers, directory, options):
    """Print one table row per measurement. `servers` is [baseline, muster]."""
    review_files = {size: directory / f"{size}.json" for size in MIN_SPEEDUPS}
    print(f"One core, TLS, median of {options.rounds} rounds of {options.seconds} s")
    print(ROW_FORMAT.format("", "baseline", "muster", "ratio", "target"), flush=True)
    for size, review_file in review_files.items():
        review_file.write_bytes(reviews.encode_review_of_size(size))
        baseline_rate, muster_rate = measure_medians(servers, review_file, "rate", CONNECTION_COUNT, options)
        speedup = muster_rate / baseline_rate
        title = f"{size / 1000:g} KB, {CONNECTION_COUNT} connections, reviews/s"
        target = format_target(f"at least {MIN_SPEEDUPS[size]}x", speedup >= MIN_SPEEDUPS[size])
        cells = f"{baseline_rate:.0f}", f"{muster_rate:.0f}", f"{speedup:.1f}x"
        print(ROW_FORMAT.format(title, *cells, target), flush=True)
    for size, review_file in review_files.items():
        baseline_ms, muster_ms = measure_medians(servers, review_file, "p99_ms", 1, options)
        title = f"{size / 1000:g} KB, 1 connection, p99 ms"
        target = format_target(f"below {MAX_P99_MS} ms", muster_ms < MAX_P99_MS)
        cells = f"{baseline_ms:.2f}", f"{muster_ms:.2f}", f"{baseline_ms / muster_ms:.1f}x"
        print(ROW_FORMAT.format(title, *cells, target), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="duration of one round for one server")
    options = parser.parse_args()
    if min(options.rounds, options.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if not shutil.which("wrk"):
        sys.exit("This benchmark requires wrk. On Debian or Ubuntu: apt-get install wrk")
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("This benchmark requires Linux and 2 cores, to pin the server and wrk to different cores.")
    with tempfile.TemporaryDirectory() as directory:
        cert_directory = Path(directory, "certs")
        command = [MUSTER_EXECUTABLE, "certs", "--dir", cert_directory]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with run_baseline(cert_directory) as baseline, run_muster(cert_directory) as muster:
            compare_servers([baseline, muster], Path(directory), options)


if __name__ == "__main__":
    main()
