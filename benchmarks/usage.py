"""muster's resource usage: API requests from the audit log, and the CPU time of its processes."""

import collections
from datetime import datetime

import psutil

WRITE_VERBS = ("create", "update", "patch", "delete", "deletecollection")


def parse_request_time(audit_event):
    """Return when the API server received the request, in seconds since the epoch."""
    return datetime.fromisoformat(audit_event["requestReceivedTimestamp"]).timestamp()


def count_requests(muster, start_time):
    """Count muster's API requests since `start_time` by (verb, resource).

    Lease requests are excluded because their number depends only on the elapsed time.
    """
    counts = collections.Counter()
    for event in muster.control_plane.list_audit_events(muster.user):
        target = event.get("objectRef", {"resource": "discovery"})
        if parse_request_time(event) >= start_time and target["resource"] != "leases":
            resource = "/".join(filter(None, [target["resource"], target.get("subresource")]))
            counts[event["verb"], resource] += 1
    return counts


def count_writes(muster, start_time):
    counts = count_requests(muster, start_time)
    return {(verb, resource): count for (verb, resource), count in counts.items() if verb in WRITE_VERBS}


def list_processes(replica):
    return [psutil.Process(pid) for pid in replica.list_pids()]


def measure_cpu_seconds(replica):
    """Return the user and system CPU time that the processes of `replica` have used."""
    cpu_times = (process.cpu_times() for process in list_processes(replica))
    return sum(times.user + times.system for times in cpu_times)
