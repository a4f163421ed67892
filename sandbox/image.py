"""`make image`: build the Dockerfile with buildah, then check that the image responds to an AdmissionReview.

The base image is built with debootstrap and conda-forge's Python, so this needs root, but no registry and no
container engine. All files, including buildah's storage, are written under `.cache/image`.
"""

import ast
import base64
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPSConnection
from pathlib import Path

from sandbox.binaries import CACHE, ROOT, install_packages
from sandbox.process import find_free_port

IMAGE_CACHE = CACHE / "image"
BUILDAH = [
    "buildah",
    "--storage-driver=vfs",
    f"--root={IMAGE_CACHE / 'storage'}",
    f"--runroot={IMAGE_CACHE / 'run'}",
]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
BASE_IMAGE = f"localhost/muster-base-{PYTHON_VERSION}"
IMAGE = "localhost/muster"
# The settings that locate pip's index. Other settings may refer to files that the build lacks.
PIP_SETTINGS = {"index-url", "proxy", "trusted-host", "timeout", "default-timeout"}

REVIEW = {
    "apiVersion": "admission.k8s.io/v1",
    "kind": "AdmissionReview",
    "request": {
        "uid": "image-check",
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "namespace": "default",
        "operation": "CREATE",
        "object": {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "hello"},
            "spec": {"containers": [{"name": "main", "image": "hello"}]},
        },
    },
}


def run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def create_container(image):
    name = run_command(*BUILDAH, "from", "--pull-never", image)
    try:
        yield name
    finally:
        run_command(*BUILDAH, "rm", name)


def build_base_image():
    IMAGE_CACHE.mkdir(parents=True, exist_ok=True)
    if BASE_IMAGE in run_command(*BUILDAH, "images", "--format={{.Name}}").split():
        return
    print("Building the Debian base image (first run only)")
    with create_container("scratch") as name:
        root = run_command(*BUILDAH, "mount", name)
        run_command("debootstrap", "--variant=minbase", "bookworm", root)
        for package in Path(root, "var/cache/apt/archives").glob("*.deb"):
            package.unlink()
        # The build string excludes the free-threaded Python.
        install_packages(
            IMAGE_CACHE / "python", [f"python {PYTHON_VERSION}.* *_cp{PYTHON_VERSION.replace('.', '')}"]
        )
        shutil.copytree(IMAGE_CACHE / "python", Path(root, "usr/local"), symlinks=True, dirs_exist_ok=True)
        run_command(*BUILDAH, "commit", "--quiet", name, BASE_IMAGE)


def render_pip_conf():
    """Return a pip.conf that gives the build the same package index as this machine."""
    settings = {}
    # Environment variables are listed first and must take precedence.
    for line in reversed(run_command(sys.executable, "-m", "pip", "config", "list").splitlines()):
        key, _, value = line.partition("=")
        if (name := key.rpartition(".")[2]) in PIP_SETTINGS:
            settings[name] = " ".join(ast.literal_eval(value).split())
    settings["cert"] = "/run/secrets/ca-bundle"
    return "[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())


def build_image(source=ROOT, tag=IMAGE):
    build_base_image()
    # SSL_CERT_FILE if it is set, else the system's bundle.
    bundle = ssl.get_default_verify_paths().cafile
    if not bundle:
        sys.exit("Set SSL_CERT_FILE to the CA bundle that pip should trust.")
    with tempfile.NamedTemporaryFile("w") as pip_conf_file:
        pip_conf_file.write(render_pip_conf())
        pip_conf_file.flush()
        options = [
            f"--build-arg=BASE_IMAGE={BASE_IMAGE}",
            f"--tag={tag}",
            "--isolation=chroot",
            "--pull-never",
        ]
        secrets = [f"--secret=id=pip-conf,src={pip_conf_file.name}", f"--secret=id=ca-bundle,src={bundle}"]
        subprocess.run([*BUILDAH, "build", "--no-cache", *options, *secrets, source], check=True)
    # vfs keeps a full copy of every image that a rebuild has replaced.
    run_command(*BUILDAH, "rmi", "--prune")


def export_image(image, archive, name):
    """Write `image` to `archive`, which a container runtime imports as `name`."""
    partial = archive.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    run_command(*BUILDAH, "push", "--quiet", image, f"docker-archive:{partial}:{name}")
    partial.replace(archive)


@contextmanager
def run_server(run_prefix, port):
    # Closing stdin stops the server even if this process is killed.
    serve = f"muster serve --cert-dir /tmp/c --port {port} --metrics-port 0 --drain 1s"
    script = f"{serve} & read line; kill $!; wait"
    with subprocess.Popen([*run_prefix, "sh", "-c", script], stdin=subprocess.PIPE):
        yield


def post_review(port, ca_file):
    context = ssl.create_default_context(cafile=ca_file)
    for _ in range(60):
        connection = HTTPSConnection("127.0.0.1", port, context=context, timeout=20)
        try:
            connection.request("POST", "/mutate", json.dumps(REVIEW), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())
        except ConnectionRefusedError:
            time.sleep(0.5)
        finally:
            connection.close()
    sys.exit("The image's server did not listen within 30 s.")


def check_image():
    port = find_free_port()
    with create_container(IMAGE) as name:
        run_prefix = [*BUILDAH, "run", "--isolation=chroot", name, "--"]
        user_id = run_command(*run_prefix, "id", "-u")
        if user_id == "0":
            sys.exit("The image runs as root.")
        run_command(*run_prefix, "muster", "certs", "--dir", "/tmp/c")
        with run_server(run_prefix, port):
            review = post_review(port, Path(run_command(*BUILDAH, "mount", name), "tmp/c/ca.crt"))
    response = review.get("response", {})
    patch = base64.b64decode(response.get("patch", "")).decode()
    if response.get("uid") != REVIEW["request"]["uid"] or not response.get("allowed") or "group" not in patch:
        sys.exit(f"The image returned an unexpected response: {review}")
    print(f"{IMAGE}, running as user {user_id}, responded to a review with {patch}")


def main():
    if missing := [tool for tool in ("buildah", "debootstrap") if not shutil.which(tool)]:
        sys.exit(f"Install the build tools first. On Debian or Ubuntu: apt-get install {' '.join(missing)}")
    if os.geteuid() != 0:
        sys.exit("debootstrap needs root. With a container engine, use `docker build -t muster:0.1.0 .`")
    build_image()
    check_image()


if __name__ == "__main__":
    main()
