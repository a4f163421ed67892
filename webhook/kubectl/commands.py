"""The `kubectl muster` commands. Imports are lazy, so each command and the server load only what they use."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
import msgspec

from webhook.api.names import ENABLED, MAX_LABEL_LENGTH, is_object_name
from webhook.kubectl.errors import CommandError, ForbiddenError, NotFoundError, sanitize_text
lazy from webhook.api.topology import DEFAULT_TOPOLOGY_LEVELS
lazy from webhook.kube.client import create_user_client
lazy from webhook.kubectl import tables
lazy from webhook.kubectl.cluster import ClusterClient
lazy from webhook.kubectl.explain import explain_gang
lazy from webhook.kubectl.holds import hold_target, resume_target
lazy from webhook.kubectl.nodes import add_device_resources, build_node_rows, list_default_resources
lazy from webhook.kubectl.queue import ChangeTracker, build_queue_rows
lazy from webhook.kubectl.targets import (
    ResolvedTarget,
    Target,
    filter_gangs,
    parse_target,
    resolve_target,
    select_current_gangs,
)

type _Decorator = Callable[[Any], Any]
type _TargetAction = Callable[[ClusterClient, ResolvedTarget], Iterable[str]]


def _validate_namespace(text: str) -> str:
    if not is_object_name(text, MAX_LABEL_LENGTH):
        raise ValueError(f"{text!r} is not a valid namespace name")
    return text


def _parse_target_argument(text: str) -> Target:
    # Passing `parse_target` itself to click would resolve its lazy import at start-up.
    return parse_target(text)


def _add_connection_options(command: Any) -> Any:
    for option in (
        click.option("--kubeconfig", type=click.Path(exists=True, dir_okay=False), help="As for kubectl."),
        click.option("--context", help="The kubeconfig context to use."),
        click.option(
            "-n", "--namespace", type=_validate_namespace, metavar="NAME", help="Default: the context's."
        ),
    ):
        command = option(command)
    return command


def _build_all_namespaces_option(help_text: str) -> _Decorator:
    return click.option("-A", "--all-namespaces", is_flag=True, help=help_text)


_output_option = click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True
)
_targets_argument = click.argument(
    "targets", nargs=-1, required=True, type=_parse_target_argument, metavar="KIND/NAME..."
)


def _create_client(
    kubeconfig: str | None, context: str | None, namespace: str | None, all_namespaces: bool = False
) -> ClusterClient:
    # A command retains nearly all that it allocates, so frequent garbage collections only slow it.
    gc.set_threshold(200_000)
    try:
        client, default_namespace = create_user_client(kubeconfig, context)
        # Exclude the modules imported so far from the collections at exit.
        gc.freeze()
        return ClusterClient(
            client, "" if all_namespaces else _validate_namespace(namespace or default_namespace)
        )
    except ValueError as error:
        raise CommandError(str(error)) from None


def _should_use_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines), color=_should_use_color())


@click.command()
@_add_connection_options
@_build_all_namespaces_option("Show the whole cluster's queue.")
@_output_option
@click.option("--all", "show_all", is_flag=True, help="Also show finished workloads and old ReplicaSets.")
@click.option("-w", "--watch", is_flag=True, help="Watch for changes.")
def queue(output: str, show_all: bool, watch: bool, **connection: Any) -> None:
    """List running and pending workloads in queue order."""
    cluster = _create_client(**connection)
    if watch:
        _watch_queue(cluster, output, show_all)
        return
    gangs, now = cluster.list_gangs(), time.time()
    rows = build_queue_rows(gangs, now, show_all=show_all)
    if output == "json":
        click.echo(msgspec.json.encode(rows))
    elif rows:
        show_namespace, color = not cluster.namespace, _should_use_color()
        _print_lines(tables.format_queue_table(rows, now, show_namespace=show_namespace, color=color))
    else:
        scope = f' in the namespace "{cluster.namespace}"' if cluster.namespace else ""
        hint = f" --all shows {len(gangs)} that ended." if gangs else ""
        click.echo(f"{tables.EMPTY_QUEUE_MESSAGE}{scope}.{hint}", err=True)


def _watch_queue(cluster: ClusterClient, output: str, show_all: bool) -> None:
    """Redraw the table on a terminal. In a pipe, or as JSON, print only the rows that change."""
    tracker, show_namespace, has_printed_header = (
        ChangeTracker(show_all=show_all),
        not cluster.namespace,
        False,
    )
    for gangs in cluster.watch_gangs():
        now = time.time()
        if output == "json":
            for row in tracker.collect_changes(gangs, now):
                click.echo(msgspec.json.encode(row))
        elif sys.stdout.isatty():
            rows = build_queue_rows(gangs, now, show_all=show_all)
            tables.draw_queue_screen(rows, now, show_namespace=show_namespace, color=_should_use_color())
        elif rows := tracker.collect_changes(gangs, now):
            header, *lines = tables.format_queue_table(rows, now, show_namespace=show_namespace, color=False)
            _print_lines(lines if has_printed_header else [header, *lines])
            has_printed_header = True


@click.command()
@_add_connection_options
@_build_all_namespaces_option("Has no effect: nodes are always shown with the pods of all namespaces.")
@_output_option
@click.option(
    "--level", "levels", multiple=True, metavar="LABEL", help="Group by this node label, widest first."
)
@click.option("--resource", "resources", multiple=True, metavar="NAME", help="Default: every device, or cpu.")
def nodes(output: str, levels: Sequence[str], resources: Sequence[str], **connection: Any) -> None:
    """Show each node's used, reserved and free devices."""
    cluster = _create_client(**connection).with_all_namespaces()
    all_nodes, pods = cluster.list_nodes(), cluster.list_bound_pods()
    try:
        if (devices := cluster.load_devices()).classes:
            all_nodes, pods = add_device_resources(all_nodes, pods, devices)
    except NotFoundError:
        pass  # resource.k8s.io/v1 needs Kubernetes 1.34 or later.
    except ForbiddenError as error:
        click.echo(f"Devices allocated by ResourceClaim are omitted: {error.message}", err=True)
    for level in levels:
        if not any(level in node.labels for node in all_nodes):
            raise CommandError(f"no node has the label {level!r}")
    for resource in resources:
        if not any(node.allocatable.get(resource) for node in all_nodes):
            raise CommandError(f"no node has the resource {resource!r}")
    rows = build_node_rows(
        all_nodes,
        pods,
        cluster.list_gangs(),
        resources=resources or list_default_resources(all_nodes),
        levels=levels or DEFAULT_TOPOLOGY_LEVELS,
    )
    if output == "json":
        click.echo(msgspec.json.encode(rows))
    elif rows:
        _print_lines(tables.format_node_report(rows))
    else:
        click.echo("The cluster has no nodes.", err=True)


@click.command()
@click.argument("target", type=_parse_target_argument, metavar="KIND/NAME")
@_add_connection_options
@_build_all_namespaces_option("Search all namespaces for the workload and its competitors.")
@_output_option
def explain(target: Target, output: str, all_namespaces: bool, **connection: Any) -> None:
    """Explain why a workload is pending, and suggest actions."""
    cluster = _create_client(**connection)
    visible_gangs = (cluster.with_all_namespaces() if all_namespaces else cluster).list_gangs()
    gangs = []
    if all_namespaces and not connection["namespace"]:
        gangs = select_current_gangs(filter_gangs(target, visible_gangs))
    if not gangs:
        namespace_gangs = [gang for gang in visible_gangs if gang.namespace == cluster.namespace]
        gangs = resolve_target(cluster, target, namespace_gangs).gangs
    if target.creates_independent_runs:
        raise CommandError(f"{target} is not queued itself; specify one of its Jobs")
    if not gangs:
        raise CommandError(
            f"{target} has no Gang: it is too new, has no pods or is ignored, "
            f"or its namespace lacks {ENABLED}=true"
        )
    now = time.time()
    explanations = [explain_gang(gang, visible_gangs, now) for gang in gangs]
    if output == "json":
        click.echo(msgspec.json.encode(explanations))
        return
    for index, explanation in enumerate(explanations):
        if index:
            click.echo()
        _print_lines(tables.format_explanation(explanation, now, color=_should_use_color()))


@click.command()
@_targets_argument
@_add_connection_options
def hold(targets: Sequence[Target], **connection: Any) -> None:
    """Remove a workload's pending pods from the queue."""
    _apply_to_targets(_create_client(**connection), targets, hold_target)


@click.command()
@_targets_argument
@_add_connection_options
def resume(targets: Sequence[Target], **connection: Any) -> None:
    """Remove a workload's hold, or restart an Inactive one."""
    _apply_to_targets(_create_client(**connection), targets, resume_target)


def _apply_to_targets(cluster: ClusterClient, targets: Sequence[Target], action: _TargetAction) -> None:
    """Run `action` on all `targets`, continuing after errors as kubectl does. Exit with 1 if any failed."""
    gangs, has_failed = cluster.list_gangs(), False
    for target in targets:
        try:
            for line in action(cluster, resolve_target(cluster, target, gangs)):
                click.echo(sanitize_text(line))
        except CommandError as error:
            error.show()
            has_failed = True
    sys.exit(int(has_failed))


COMMANDS = (queue, nodes, explain, hold, resume)
_OPTIONS_WITH_VALUE = ("-n", "--namespace", "--context", "--kubeconfig")


class Group(click.Group):
    """Also accepts options before the command name, as in `kubectl muster -n team queue`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = 0
        while index < len(args) and args[index].startswith("-"):
            index += 2 if args[index] in _OPTIONS_WITH_VALUE else 1
        if index < len(args) and self.commands.get(args[index]) in COMMANDS:
            args = [args[index], *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args)
