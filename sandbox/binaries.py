"""The control plane's executables, installed from conda-forge into `.cache/` on first use.

`python -m sandbox.binaries` installs them all. An executable in `$KUBEBUILDER_ASSETS` takes precedence.
"""

import asyncio
import fcntl
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache"

# Package specs by conda prefix. Two versions of one package need separate prefixes.
PREFIXES = {
    "kubernetes": ["kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd 3.*"],
    "helm4": ["kubernetes-helm 4.*"],
    "helm3": ["kubernetes-helm 3.*"],
    # Only to check the dashboard's queries.
    "prometheus": ["prometheus >=2.34"],
}
# The (prefix, executable name) of each program.
PROGRAMS = {
    "etcd": ("kubernetes", "etcd"),
    "kube-apiserver": ("kubernetes", "kube-apiserver"),
    "kube-controller-manager": ("kubernetes", "kube-controller-manager"),
    "kube-scheduler": ("kubernetes", "kube-scheduler"),
    "kubectl": ("kubernetes", "kubectl"),
    "helm": ("helm4", "helm"),
    "helm3": ("helm3", "helm"),
    "prometheus": ("prometheus", "prometheus"),
}


def get_program_path(program):
    """Return the path of `program`, a key of `PROGRAMS`, and install it first if it is missing."""
    assets_directory = os.environ.get("KUBEBUILDER_ASSETS")
    if assets_directory and Path(assets_directory, program).exists():
        return str(Path(assets_directory, program).resolve())
    prefix, name = PROGRAMS[program]
    install_packages(CACHE / prefix, PREFIXES[prefix])
    return str(CACHE / prefix / "bin" / name)


def install_packages(directory, specs):
    """Install the conda package `specs` into `directory`, unless they are already installed there."""
    marker_file = directory / "installed"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(directory.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker_file.exists() or marker_file.read_text() != str(specs):
            # A subprocess keeps the installer's threads and memory out of measurements.
            subprocess.run(
                [sys.executable, "-m", "sandbox.binaries", directory, *specs], cwd=ROOT, check=True
            )
            marker_file.write_text(str(specs))


async def _install_with_rattler(directory, *specs):
    import rattler

    print("Installing", ", ".join(specs), file=sys.stderr)
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, directory, cache_dir=CACHE / "packages", show_progress=False)
    # rattler's threads can abort the interpreter during a normal shutdown.
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(_install_with_rattler(*sys.argv[1:]))
    else:
        for program in PROGRAMS:
            print(get_program_path(program))
