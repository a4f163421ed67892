"""The number of namespace labels is bounded."""

from webhook.controller.namespace_metrics import MAX_NAMESPACES, OTHER_LABEL, NamespaceCounters


def get_wait_counts(counters):
    samples = [*family.samples for family in counters.collect_metrics()]
    return {
        sample.labels["namespace"]: sample.value
        for sample in samples
        if sample.name == "muster_wait_seconds_count"
    }


def test_excess_namespaces_share_a_label_until_one_is_deleted():
    counters, namespaces = NamespaceCounters(), [f"team-{index}" for index in range(MAX_NAMESPACES + 50)]
    for namespace in namespaces:
        counters.count_wait(namespace, 5)
    wait_counts = get_wait_counts(counters)
    assert (len(wait_counts), wait_counts[OTHER_LABEL]) == (MAX_NAMESPACES + 1, 50)

    counters.retain_namespaces(namespaces[1:])
    assert [counters.assign_label(name) for name in ("new", "newer", "team-1")] == [
        "new",
        OTHER_LABEL,
        "team-1",
    ]
    assert "team-0" not in get_wait_counts(counters)
