"""The report of `kubectl muster nodes`."""

import json

import click

from sandbox import manifests
from sandbox.manifests import GPU
from tests.unit.kubectl.builders import build_gang
from webhook.api.nodes import parse_node
from webhook.api.pods import parse_pod
from webhook.api.selectors import LabelSelector
from webhook.kubectl.nodes import build_node_rows, list_default_resources
from webhook.kubectl.tables import format_node_report


def build_node(name, gpus=8, **options):
    return parse_node(json.dumps(manifests.build_node(name, gpus=gpus, **options)).encode())


def build_pod(name, node_name, gpus, **options):
    manifest = manifests.build_pod(name, namespace="team", node_name=node_name, gpus=gpus, **options)
    return parse_pod(json.dumps(manifest).encode(), LabelSelector())


def render_report(nodes, pods, gangs=(), levels=()):
    rows = build_node_rows(nodes, pods, gangs, resources=list_default_resources(nodes), levels=levels)
    return [click.unstyle(line) for line in format_node_report(rows)]


def test_report_shows_used_reserved_and_unavailable_devices():
    cordon_taints = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]
    nodes = [
        build_node("c", labels={"rack": "1"}),
        build_node("a", labels={"rack": "2"}),
        build_node("b", labels={"rack": "2"}, taints=cordon_taints),
        build_node("no-devices", gpus=0),
    ]
    pods = [build_pod("p", "c", 3, labels={"muster.dev/group": "running-x"}), build_pod("bare", "b", 1)]
    gangs = [
        build_gang("running", "Running"),
        build_gang("queued", gpus=7, position=1, reserved_nodes=("c", "a", "deleted")),
    ]
    assert render_report(nodes, pods, gangs, levels=["rack"])[:7] == [
        f"{GPU}: 4 of 24 used, 7 reserved, 6 free (at most 6 on one node, 0 of 3 nodes fully free)",
        "NODE  USE       FREE  USED BY",
        "1               0/8",
        "  c   ###rrrrr  0/8   team/job/running (3); reserved for team/job/queued",
        "2               6/16",
        "  a   rr......  6/8   reserved for team/job/queued",
        "  b   #xxxxxxx  0/8   team/pod/bare (1); cordoned",
    ]


def test_report_shows_cpu_when_there_are_no_devices():
    lines = render_report([build_node("a", gpus=0, cpu=64)], [build_pod("p", "a", None, cpu="16")])
    assert f"{'#' * 8}{'.' * 24}  48/64" in "".join(lines)
