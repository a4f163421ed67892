"""The images and executables that the cluster needs, prepared in `.cache/e2e` because it has no network."""

import hashlib
import tempfile
from pathlib import Path

import yaml

from sandbox import image, previous
from sandbox.binaries import CACHE, PREFIXES, ROOT, install_packages
from sandbox.install import CHART

E2E_CACHE = CACHE / "e2e"
IMAGE_DIRECTORY = E2E_CACHE / "images"
NODE_PREFIX = E2E_CACHE / "node"
# The control plane of the oldest Kubernetes that the chart accepts.
OLDEST_PREFIX = E2E_CACHE / "oldest"

_CHART_METADATA = yaml.safe_load((CHART / "Chart.yaml").read_text())
IMAGE_TAG = _CHART_METADATA["appVersion"]
OLDEST_VERSION = _CHART_METADATA["kubeVersion"].removeprefix(">=").rpartition(".")[0]


def prepare_artifacts() -> None:
    IMAGE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    install_packages(
        NODE_PREFIX, [PREFIXES["kubernetes"][0].replace("server", "node"), "runc", "cni-plugins"]
    )
    install_packages(OLDEST_PREFIX, [f"kubernetes-server {OLDEST_VERSION}.*"])
    _build_pause_image()
    _build_muster_image(previous.extract_source(), previous.COMMIT)
    _build_muster_image(ROOT, IMAGE_TAG)


def _build_pause_image() -> None:
    with tempfile.TemporaryDirectory() as directory, image.create_container("scratch") as name:
        image.run_command("cc", "-static", "-o", f"{directory}/pause", ROOT / "e2e/pause.c")
        image.run_command(*image.BUILDAH, "copy", name, f"{directory}/pause", "/pause")
        image.run_command(*image.BUILDAH, "config", '--entrypoint=["/pause"]', "--user=65535", name)
        image.run_command(*image.BUILDAH, "commit", "--quiet", name, "localhost/pause")
    image.export_image("localhost/pause", IMAGE_DIRECTORY / "pause.tar", "localhost/pause:1")


def _build_muster_image(source: Path, tag: str) -> None:
    """Build and export the image of `source` as `tag`, unless its input files are unchanged."""
    files = [source / name for name in ("Dockerfile", "pyproject.toml", "requirements.lock")]
    files += sorted((source / "webhook").rglob("*.py"))
    digest = hashlib.sha256(b"".join(bytes(file) + file.read_bytes() for file in files)).hexdigest()
    archive, digest_file = IMAGE_DIRECTORY / f"muster-{tag}.tar", IMAGE_DIRECTORY / f"muster-{tag}.sha256"
    if not (archive.exists() and digest_file.exists() and digest_file.read_text() == digest):
        image.build_image(source, f"{image.IMAGE}:{tag}")
        image.export_image(f"{image.IMAGE}:{tag}", archive, f"docker.io/library/muster:{tag}")
        digest_file.write_text(digest)
