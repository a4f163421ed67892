"""PersistentVolumeClaims, PersistentVolumes and StorageClasses: the fields that kube-scheduler filters on."""

from functools import lru_cache

import msgspec
from msgspec import Raw, Struct, field

from webhook.api.meta import CachedObject, Key, ObjectMeta, get_identity_fields, intern_value
from webhook.api.requirements import NodeSelector
from webhook.api.selectors import NodeSelectorTerm, SelectorRequirement

_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
# It takes precedence over `spec.storageClassName`.
_BETA_STORAGE_CLASS = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
# The labels that the VolumeZone plugin compares, each with the label that replaces it on a node without it.
_FALLBACK_BY_ZONE_LABEL = {
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "",
    "topology.kubernetes.io/zone": "",
}
_NO_ZONE_LABELS_TERM = NodeSelectorTerm(
    tuple(SelectorRequirement(label, "DoesNotExist") for label in _FALLBACK_BY_ZONE_LABEL)
)


class PersistentVolumeClaim(CachedObject, kw_only=True, gc=False):
    storage_class: str = ""
    # A user can set it before the claim is bound.
    volume_name: str = ""
    is_bound: bool = False
    is_lost: bool = False
    is_terminating: bool = False
    is_read_write_once_pod: bool = False
    # The node for which a volume is being provisioned. Empty once the claim is bound.
    selected_node: str = ""
    # The UID of the pod that controls the claim, as a pod does that of a generic ephemeral volume.
    pod_uid: str = ""


class PersistentVolume(CachedObject, kw_only=True, gc=False):
    storage_class: str = ""
    # None if it does not restrict the nodes.
    node_affinity: NodeSelector | None = None
    zone_selectors: tuple[NodeSelector, ...] = ()
    # The claim that it is bound to or reserved for. None once it is released.
    claim_key: Key | None = None
    # Any claim of its class may be bound to it.
    is_available: bool = False


class StorageClass(CachedObject, kw_only=True, gc=False):
    waits_for_first_consumer: bool = False
    # The nodes for which it can provision a volume: empty without a provisioner, and None for all nodes.
    provisionable_nodes: NodeSelector | None = None


class _Status(Struct, gc=False):
    phase: str = ""


class _ClaimSpec(Struct, rename="camel", gc=False):
    access_modes: tuple[str, ...] = ()
    storage_class_name: str = ""
    volume_name: str = ""


class _WireClaim(Struct, gc=False):
    metadata: ObjectMeta
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)
    status: _Status = field(default_factory=_Status)


class _ClaimReference(Struct, gc=False):
    namespace: str = ""
    name: str = ""


class _RequiredNodes(Struct, rename="camel", gc=False):
    node_selector_terms: tuple[NodeSelectorTerm, ...] | None = None


class _VolumeNodeAffinity(Struct, gc=False):
    required: _RequiredNodes | None = None


class _VolumeSource(Struct, gc=False):
    """Only its presence is needed."""


class _VolumeSpec(Struct, rename="camel", gc=False):
    storage_class_name: str = ""
    claim_ref: _ClaimReference | None = None
    node_affinity: _VolumeNodeAffinity | None = None
    aws_elastic_block_store: _VolumeSource | None = None
    cinder: _VolumeSource | None = None
    gce_persistent_disk: _VolumeSource | None = None
    vsphere_volume: _VolumeSource | None = None


class _WireVolume(Struct, gc=False):
    metadata: ObjectMeta
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)
    status: _Status = field(default_factory=_Status)


class _TopologyRequirement(Struct, gc=False):
    key: str = ""
    values: tuple[str, ...] = ()


class _TopologyTerm(Struct, rename="camel", gc=False):
    match_label_expressions: tuple[_TopologyRequirement, ...] = ()


class _WireClass(Struct, rename="camel", gc=False):
    metadata: ObjectMeta
    provisioner: str = ""
    volume_binding_mode: str = ""
    allowed_topologies: tuple[_TopologyTerm, ...] = ()


_decode_claim = msgspec.json.Decoder(_WireClaim).decode
_decode_volume = msgspec.json.Decoder(_WireVolume).decode
_decode_class = msgspec.json.Decoder(_WireClass).decode


def parse_volume_claim(raw: bytes | Raw) -> PersistentVolumeClaim:
    wire = _decode_claim(raw)
    meta, spec, annotations = wire.metadata, wire.spec, wire.metadata.annotations or {}
    is_bound, owner = bool(spec.volume_name) and _BIND_COMPLETED in annotations, meta.find_controller()
    return PersistentVolumeClaim(
        **get_identity_fields(meta),
        storage_class=_parse_class_name(meta, spec.storage_class_name),
        volume_name=spec.volume_name,
        is_bound=is_bound,
        is_lost=wire.status.phase == "Lost",
        is_terminating=bool(meta.deletion_timestamp),
        is_read_write_once_pod="ReadWriteOncePod" in spec.access_modes,
        selected_node="" if is_bound else annotations.get(_SELECTED_NODE, ""),
        pod_uid=owner.uid if owner and owner.kind == "Pod" else "",
    )


def parse_volume(raw: bytes | Raw) -> PersistentVolume:
    wire = _decode_volume(raw)
    meta, spec, labels = wire.metadata, wire.spec, wire.metadata.labels or {}
    claim = None if wire.status.phase in ("Released", "Failed") else spec.claim_ref
    zone_labels = tuple((label, labels[label]) for label in _FALLBACK_BY_ZONE_LABEL if label in labels)
    return PersistentVolume(
        **get_identity_fields(meta),
        storage_class=_parse_class_name(meta, spec.storage_class_name),
        node_affinity=intern_value(_parse_node_affinity(spec)),
        zone_selectors=_build_zone_selectors(zone_labels),
        claim_key=Key(intern_value(claim.namespace), claim.name) if claim else None,
        is_available=wire.status.phase == "Available" and not (spec.claim_ref or meta.deletion_timestamp),
    )


def parse_storage_class(raw: bytes | Raw) -> StorageClass:
    wire = _decode_class(raw)
    terms = tuple(
        NodeSelectorTerm(
            tuple(
                SelectorRequirement(label.key, "In", label.values) for label in term.match_label_expressions
            )
        )
        for term in wire.allowed_topologies
    )
    return StorageClass(
        **get_identity_fields(wire.metadata),
        waits_for_first_consumer=wire.volume_binding_mode == "WaitForFirstConsumer",
        provisionable_nodes=() if wire.provisioner in ("", _NO_PROVISIONER) else terms or None,
    )


def _parse_class_name(meta: ObjectMeta, storage_class_name: str) -> str:
    return intern_value((meta.annotations or {}).get(_BETA_STORAGE_CLASS, storage_class_name))


def _parse_node_affinity(spec: _VolumeSpec) -> NodeSelector | None:
    # CSI migration rewrites the affinity of these volumes to other labels before kube-scheduler compares it.
    in_tree_sources = spec.aws_elastic_block_store, spec.cinder, spec.gce_persistent_disk, spec.vsphere_volume
    if not (spec.node_affinity and spec.node_affinity.required) or any(in_tree_sources):
        return None
    # kube-scheduler compares only a node's labels with a volume's affinity, so `matchFields` always match.
    terms = spec.node_affinity.required.node_selector_terms or ()
    if any(term.match_fields and not term.match_expressions for term in terms):
        return None
    return tuple(NodeSelectorTerm(term.match_expressions) for term in terms)


@lru_cache(maxsize=256)
def _build_zone_selectors(zone_labels: tuple[tuple[str, str], ...]) -> tuple[NodeSelector, ...]:
    """Return a selector for each valid label. A node without any zone or region label matches them all."""
    selectors = []
    for label, value in zone_labels:
        zones = tuple(sorted(value.split("__")))
        terms = [_NO_ZONE_LABELS_TERM, NodeSelectorTerm((SelectorRequirement(label, "In", zones),))]
        if fallback := _FALLBACK_BY_ZONE_LABEL[label]:
            is_absent = SelectorRequirement(label, "DoesNotExist")
            terms.append(NodeSelectorTerm((is_absent, SelectorRequirement(fallback, "In", zones))))
        if all(zones):
            selectors.append(tuple(terms))
    return tuple(selectors)
