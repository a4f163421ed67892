"""Object metadata, value interning, and access to JSON fields by dotted path."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, force_setattr

type Json = dict[str, Any]
# An object's labels and annotations, merged by `ObjectMeta.extract_values`.
type MetadataValues = Mapping[str, str]

# Labels and annotations without one of these prefixes are dropped during parsing.
_RETAINED_PREFIXES = (
    "muster.dev/",
    "provisioning.muster.dev/",
    "scheduling.x-k8s.io/pod-group",
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/",
    "volcano.sh/",
    "fluence.",
    "kueue.x-k8s.io/",
    "kai.scheduler/",
    "pod-group-name",
    "yunikorn.apache.org/",
    "internal.yunikorn.apache.org/",
    "controller-revision-hash",
    "deployment.kubernetes.io/revision",
    "jobset.sigs.k8s.io/replicatedjob-name",
    "jobset.sigs.k8s.io/restart-attempt",
    "leaderworkerset.sigs.k8s.io/size",
    "leaderworkerset.sigs.k8s.io/template-revision-hash",
    "ray.io/group",
    "ray.io/node-type",
    "training.kubeflow.org/replica-type",
    "autoscaling.x-k8s.io/",
    "kubernetes.io/config.mirror",
)
# Bounds the memory of cached values. It exceeds every valid length, so a truncated value stays invalid.
_MAX_VALUE_LENGTH = 300
# Interned values outlive their objects, and any user can submit a large value.
_MAX_INTERNED_LENGTH, _MAX_INTERNED_KEYS = 1000, 16


class Key(NamedTuple):
    """Identifies an object or a group. `namespace` is "" for a cluster-scoped object."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class ObjectReference(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class ObjectMeta(Struct, rename="camel", omit_defaults=True, gc=False):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[ObjectReference] | None = None
    finalizers: list[str] | None = None

    def find_controller(self) -> ObjectReference | None:
        for reference in self.owner_references or ():
            if reference.controller:
                return reference
        return None

    def extract_values(self) -> dict[str, str]:
        """Return the labels and annotations that muster reads. An annotation overrides a label."""
        return {
            key: value[:_MAX_VALUE_LENGTH]
            for source in (self.labels, self.annotations)
            if source
            for key, value in source.items()
            if key.startswith(_RETAINED_PREFIXES)
        }

    def parse_version(self) -> int:
        return parse_resource_version(self.resource_version)


def parse_resource_version(resource_version: str) -> int:
    return int(resource_version) if resource_version.isdecimal() else 0


class PartialObjectMetadata(Struct, gc=False):
    """An object of any kind, of which only `metadata` is decoded."""

    metadata: ObjectMeta


class CachedObject(Struct, kw_only=True, gc=False):
    """The identity and resourceVersion that every cached object has."""

    namespace: str = ""
    name: str = ""
    uid: str = ""
    version: int = 0

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)


@lru_cache(maxsize=4096, typed=True)
def _get_interned_value(value: Any) -> Any:
    return value


def intern_value[T](value: T) -> T:
    """Return a recently seen object equal to `value`, so that many cached objects share one copy."""
    is_small = len(value if isinstance(value, str) else repr(value)) <= _MAX_INTERNED_LENGTH
    interned: T = _get_interned_value(value) if is_small else value
    return interned


def intern_metadata_values(metadata_values: MetadataValues) -> MetadataValues:
    if len(metadata_values) > _MAX_INTERNED_KEYS:
        return metadata_values
    return _get_interned_mapping(tuple(metadata_values.items()))


@lru_cache(maxsize=256)
def _get_interned_mapping(items: tuple[tuple[str, str], ...]) -> MetadataValues:
    return dict(items)


def intern_strings(value: Any) -> None:
    """Intern the strings in the Struct or tuple `value`, recursively and in place.

    This also modifies frozen Structs, so call it only on a newly decoded object.
    """
    if isinstance(value, tuple):
        for item in value:
            intern_strings(item)
    elif isinstance(value, Struct):
        for name, item in zip(value.__struct_fields__, astuple(value), strict=True):
            if item and isinstance(item, str):
                force_setattr(value, name, intern_value(item))
            elif isinstance(item, dict):
                item.update({key: intern_value(text) for key, text in item.items()})
            elif item:
                intern_strings(item)


def get_identity_fields(meta: ObjectMeta) -> Json:
    """Return the `CachedObject` fields of `meta`, as keyword arguments."""
    return {
        "namespace": intern_value(meta.namespace),
        "name": meta.name,
        "uid": meta.uid,
        "version": meta.parse_version(),
    }


def iter_field_values(value: Any, path: str) -> Iterator[Any]:
    """Yield the non-null values at the dotted `path`, in which `*` matches every item of a list or map."""
    if not path:
        if value is not None:
            yield value
        return
    step, _, rest = path.partition(".")
    if step == "*" and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_field_values(item, rest)
    elif isinstance(value, dict):
        yield from iter_field_values(value.get(step), rest)


def get_field(value: Any, path: str, default: Any = None) -> Any:
    """Return the value at the dotted `path`, or `default` if it is missing or null. `*` is not supported."""
    for step in path.split(".") if path else ():
        value = value.get(step) if isinstance(value, dict) else None
    return default if value is None else value


def get_count(value: Any, path: str, default: int) -> int:
    """Return the non-negative integer at `path`, or `default` for any other value.

    A custom resource without a schema can hold a value of any type.
    """
    count = get_field(value, path)
    return count if type(count) is int and count >= 0 else default


def build_nested_object(path: str, value: Any) -> Json:
    """Return an object that contains only `value`, at the dotted `path`."""
    step, _, rest = path.partition(".")
    return {step: build_nested_object(rest, value) if rest else value}


def get_true_conditions(obj: Json) -> dict[str, Json]:
    """Return the conditions of `obj` whose status is "True", by type."""
    return {
        str(get_field(condition, "type")): condition
        for condition in iter_field_values(obj, "status.conditions.*")
        if get_field(condition, "status") == "True"
    }
