"""The `muster` command. Imports are lazy, so that each command loads only the libraries that it uses."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec
lazy import gevent.monkey

from webhook.api.meta import Json
from webhook.api.names import MAX_LABEL_LENGTH, is_object_name
from webhook.api.policy import Policy, parse_policy
from webhook.api.times import parse_duration
from webhook.kubectl import commands
lazy from webhook.certificates.issue import write_development_certificates
lazy from webhook.controller.uninstall import uninstall_muster
lazy from webhook.kube.client import ApiError, create_client
lazy from webhook.logs import configure_logging
lazy from webhook.offline import review as offline
lazy from webhook.offline.file_lister import FileLister
lazy from webhook.offline.manifests import STANDARD_INPUT, ManifestError, parse_manifests, read_manifests
lazy from webhook.options import Options
lazy from webhook.server.runtime_directory import create_runtime_directory
lazy from webhook.server.serve import Server

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
_PORT = click.IntRange(0, 65535)
_EXISTING_PATH = click.Path(exists=True, path_type=Path)


class _InputError(click.ClickException):
    # Exit code 1 means a denial.
    exit_code = 2


def _build_option(flag: str, default: Any, help_text: str, **attributes: Any) -> Callable[[Any], Any]:
    """Return a `click.option` that also reads the environment variable MUSTER_<FLAG>."""
    variable = "MUSTER_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag,
        default=default,
        help=help_text,
        envvar=variable,
        show_default=True,
        show_envvar=True,
        **attributes,
    )


def _parse_duration(text: str) -> float:
    try:
        return 0 if text in ("0", "0s") else parse_duration(text)
    except ValueError as expected_format:
        raise ValueError(f"{text!r} is not {expected_format}") from None


def _build_duration_option(
    flag: str, default: str, help_text: str, *, min_seconds: int = 0
) -> Callable[[Any], Any]:
    def parse_value(text: str) -> float:
        if (seconds := _parse_duration(text)) < min_seconds:
            raise ValueError(f"duration {text!r} is less than the minimum of {min_seconds}s")
        return seconds

    return _build_option(flag, default, help_text, type=parse_value, metavar="DURATION")


def _parse_name(text: str) -> str:
    if not is_object_name(text, MAX_LABEL_LENGTH):
        raise ValueError(f"{text!r} is not a Kubernetes name")
    return text


_kubeconfig_option = _build_option(
    "--kubeconfig",
    None,
    "The kubeconfig of the cluster to connect to.",
    type=click.Path(exists=True, dir_okay=False),
)
_namespace_option = _build_option(
    "--namespace",
    "muster-system",
    "The namespace that muster is installed in.",
    type=_parse_name,
    metavar="NAME",
)
_name_option = _build_option(
    "--name", "muster", "The name of the Service, Lease and webhooks.", type=_parse_name, metavar="NAME"
)
_policy_option = _build_option(
    "--policy", "{}", "Defaults, schedulers and kinds, as in the chart's values.", metavar="JSON"
)
_objects_option = _build_option(
    "--objects", None, "Manifests to look objects up in, without a cluster.", type=_EXISTING_PATH
)


def _parse_policy(text: str, namespace: str) -> Policy:
    try:
        return parse_policy(text, namespace)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--policy") from None


@contextmanager
def _report_input_errors(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise _InputError(str(error)) from None


def _is_in_pod() -> bool:
    token = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
    return "KUBERNETES_SERVICE_HOST" in os.environ and token.exists()


def _enable_gevent() -> None:
    """Monkey-patch the standard library. Call it before any lazy import loads ssl or urllib3."""
    # Otherwise each greenlet records the stack that spawned it.
    gevent.config.track_greenlet_tree = False
    gevent.monkey.patch_all()


@click.group(cls=commands.Group, commands=commands.COMMANDS)
@click.version_option(package_name="muster-webhook")
def main() -> None:
    """Group pods, and start gangs all-or-nothing and in order."""


@main.command()
@_build_option("--host", "127.0.0.1", "The address to listen on.")
@_build_option("--port", 8443, "The HTTPS port.", type=_PORT)
@_build_option("--metrics-port", 8080, "The HTTP port of /metrics; 0 disables it.", type=_PORT)
@_kubeconfig_option
@_namespace_option
@_name_option
@_build_option(
    "--cert-dir",
    None,
    "Serve tls.crt and tls.key from this directory instead of generating them.",
    type=_EXISTING_PATH,
)
@_objects_option
@_policy_option
@_build_option(
    "--client-ca", None, "Require a client certificate from this CA for reviews.", type=_EXISTING_PATH
)
@_build_option("--workers", 1, "The number of admission worker processes.", type=click.IntRange(1, 64))
@_build_duration_option("--drain", "5s", "In a cluster, how long to keep serving after SIGTERM.")
@_build_duration_option("--ca-lifetime", "8760h", "The lifetime of the generated CA.", min_seconds=10)
@_build_duration_option(
    "--cert-lifetime", "2160h", "The lifetime of the serving certificate.", min_seconds=10
)
@_build_duration_option(
    "--sweep-interval", "5m", "The interval between resyncs of all groups.", min_seconds=1
)
@_build_option(
    "--follow-registration",
    False,
    "Release all pods and workloads while the webhook is not registered.",
    is_flag=True,
)
@_build_option(
    "--log-level",
    "info",
    "The minimum severity to log.",
    type=click.Choice(["debug", "info", "warning", "error"]),
)
def serve(objects: Path | None, policy: str, log_level: str, **flags: Any) -> None:
    """Serve the admission webhooks and, in a cluster, run the controller."""
    _enable_gevent()
    configure_logging(log_level)
    in_cluster = bool(flags["kubeconfig"]) or (objects is None and _is_in_pod())
    if in_cluster and objects:
        raise click.UsageError("--objects is for standalone mode and cannot be combined with --kubeconfig")
    if not in_cluster:
        flags |= {"cert_dir": flags["cert_dir"] or _ensure_local_certificates(), "drain": 0}
    options = Options(**flags, in_cluster=in_cluster, policy=_parse_policy(policy, flags["namespace"]))
    with create_runtime_directory() as runtime_directory:
        # prometheus-client selects multiprocess mode on import, which the first use of `Server` triggers.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(runtime_directory)
        with _report_input_errors(ManifestError, ValueError):
            manifests = read_manifests(objects) if objects else ()
            server = Server(options, runtime_directory, FileLister(manifests, options.policy))
        server.run()


def _ensure_local_certificates() -> Path:
    directory = Path("certs")
    if not (directory / "tls.crt").exists():
        _write_certificates(directory, ())
    return directory


def _write_certificates(directory: Path, hosts: Sequence[str]) -> None:
    with _report_input_errors(OSError, ValueError):
        write_development_certificates(directory, (*_LOCAL_HOSTS, *hosts), time.time())
    click.echo(f"Wrote ca.crt, tls.crt and tls.key to {directory}", err=True)


@main.command()
@click.option("--dir", "directory", default="certs", show_default=True, type=click.Path(path_type=Path))
@click.option(
    "--host", "hosts", multiple=True, help="An additional DNS name or IP address for the certificate."
)
def certs(directory: Path, hosts: Sequence[str]) -> None:
    """Write a development CA certificate, serving certificate and key."""
    _write_certificates(directory, hosts)


@main.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
@_objects_option
@_policy_option
@_namespace_option
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--strict", is_flag=True, help="Also exit with code 1 on a warning.")
def review(
    files: Sequence[Path], objects: Path | None, policy: str, namespace: str, output: str, strict: bool
) -> None:
    """Show what muster would do with manifests or AdmissionReviews. Exit with code 1 on a denial."""
    parsed_policy = _parse_policy(policy, namespace)
    with _report_input_errors(ManifestError):
        inputs: list[tuple[str, Json]] = []
        for file in files:
            source = STANDARD_INPUT if str(file) == "-" else str(file)
            manifests = list(
                parse_manifests(source, sys.stdin.buffer.read()) if str(file) == "-" else read_manifests(file)
            )
            if not manifests:
                # In CI, empty input means a wrong path or a failed command earlier in the pipeline.
                raise ManifestError(f"{source}: empty, with no objects to review")
            inputs += manifests
        lister = FileLister([*(read_manifests(objects) if objects else ()), *inputs], parsed_policy)
        results = [
            offline.review_object(source, obj, lister, parsed_policy, time.time()) for source, obj in inputs
        ]
    click.echo(
        msgspec.json.encode(results) if output == "json" else "\n".join(offline.format_results(results))
    )
    sys.exit(0 if all(result.allowed and not (strict and result.warnings) for result in results) else 1)


@main.command()
@_kubeconfig_option
@_namespace_option
@_name_option
@_policy_option
def uninstall(kubeconfig: str | None, namespace: str, name: str, policy: str) -> None:
    """Unregister the webhooks, remove muster's gates and resume what it suspended."""
    _enable_gevent()
    if not kubeconfig and not _is_in_pod():
        raise click.UsageError("--kubeconfig is required outside a pod")
    with _report_input_errors(ApiError, ValueError):
        uninstall_muster(create_client(kubeconfig), name, _parse_policy(policy, namespace), click.echo)
    click.echo("muster released all pods and workloads. The Gang objects were not deleted.")
