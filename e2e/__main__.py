"""Builds the images, then runs this package's tests on the hub: the isolated host of the control plane."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from e2e import artifacts
from sandbox import program
from sandbox.binaries import ROOT
from sandbox.process import spawn_cleanup_process

DEBIAN_PACKAGES = {
    "buildah": "buildah",
    "cc": "gcc libc6-dev",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "debootstrap": "debootstrap",
    "ip": "iproute2",
    "iptables-legacy": "iptables",
}
# Killing the hub's PID 1 kills its other processes, which removes all mounts and links. Only cgroups remain.
TEARDOWN_SCRIPT = """
kill -s KILL "${1##*-}"
for attempt in $(seq 120); do
    remaining=$(find /sys/fs/cgroup -type d -name "${1%-*}" -prune)
    [ -z "$remaining" ] && exit 0
    find $remaining -depth -type d -exec rmdir {} + || sleep 0.5
done
exit 1
"""


def main() -> int | str:
    if os.geteuid() != 0:
        return "Kubelets need root."
    if missing := [package for tool, package in DEBIAN_PACKAGES.items() if not shutil.which(tool)]:
        return f"Install the tools first. On Debian or Ubuntu: apt-get install {' '.join(missing)}"
    if not Path("/sys/fs/cgroup/cpuset").is_dir():
        return "The nodes need cgroup v1, and this machine does not mount it."
    artifacts.prepare_artifacts()
    name = f"muster-e2e-{secrets.token_hex(4)}"
    pytest = [sys.executable, "-m", "pytest", "e2e", "-v", "--durations=0", "-p", "no:cacheprovider"]
    path = (
        f"/run/bin:{artifacts.NODE_PREFIX}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    )
    command = ["sh", "e2e/isolate.sh", name, "sh", "e2e/hub.sh", *pytest, *sys.argv[1:]]
    # The cleanup process kills the hub by PID, so the hub must not be reaped before that has run.
    with subprocess.Popen(command, cwd=ROOT, env={"PATH": path}, start_new_session=True) as hub:
        with spawn_cleanup_process(TEARDOWN_SCRIPT, f"{name}-{hub.pid}") as cleanup_process:
            os.waitid(os.P_PID, hub.pid, os.WEXITED | os.WNOWAIT)
        if cleanup_process.wait():
            return f"Could not remove the cgroups named {name}."
    return hub.returncode


if __name__ == "__main__":
    program.run_main(main)
