"""Reads Kubernetes objects from JSON and YAML files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from webhook.admission.review import MalformedReviewError
from webhook.api.meta import Json

STANDARD_INPUT = "standard input"
_JSON_START = re.compile(rb'[\s\[]*{\s*"')
_SUFFIXES = (".json", ".yaml", ".yml")
_MAX_NESTING_DEPTH = 200
# Nested YAML aliases can expand to billions of values.
_MAX_ALIAS_EXPANSION = 1_000_000


class ManifestError(Exception):
    """An unreadable or invalid manifest. The message names the file and the cause."""


@contextmanager
def report_errors_at(location: str) -> Iterator[None]:
    """Convert errors caused by an object's field values to a ManifestError that names `location`."""
    try:
        yield
    except (MalformedReviewError, ValueError, TypeError, RecursionError) as error:
        hint = " (label and annotation values need quotes)" if "Expected `str`" in str(error) else ""
        raise ManifestError(f"{location}: {error}{hint}") from None


class _Loader(yaml.CSafeLoader):
    """Loads YAML as kubectl does: keys, timestamps and `=` are strings, and null values are omitted."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        return {str(key): value for key, value in mapping.items() if value is not None}


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def read_manifests(path: Path) -> Iterator[tuple[str, Json]]:
    """Yield (location, object) pairs from the file `path`, or from all manifests under that directory."""
    files = sorted(file for file in path.rglob("*") if file.suffix in _SUFFIXES) if path.is_dir() else [path]
    for file in files:
        try:
            content = file.read_bytes()
        except OSError as error:
            raise ManifestError(f"{file}: {error.strerror}") from None
        yield from parse_manifests(str(file), content)


def parse_manifests(source: str, content: bytes) -> Iterator[tuple[str, Json]]:
    """Yield (location, object) pairs from `content`, with Lists flattened. `source` is its file name."""
    try:
        documents = [json.loads(content)] if _is_json(source, content) else _load_yaml_documents(content)
    except RecursionError:
        raise ManifestError(f"{source}: nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        detail = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise ManifestError(f"{source}: {detail}") from None
    for document_number, document in enumerate(documents, 1):
        location = f"{source}, document {document_number}" if len(documents) > 1 else source
        for obj in _flatten_lists(document):
            if not isinstance(obj, dict) or not all(
                isinstance(obj.get(key), str) for key in ("apiVersion", "kind")
            ):
                raise ManifestError(f"{location}: not a Kubernetes object: missing apiVersion or kind")
            yield location, obj


def _is_json(source: str, content: bytes) -> bool:
    """Return whether to parse `content` as JSON, some of whose escape sequences libyaml rejects.

    Standard input has no file suffix, so it is detected by its first characters.
    """
    return source.endswith(".json") or (source == STANDARD_INPUT and _JSON_START.match(content) is not None)


def _flatten_lists(document: Any) -> Iterator[Any]:
    if isinstance(document, list):
        for item in document:
            yield from _flatten_lists(item)
    elif isinstance(document, dict) and str(document.get("kind")).endswith("List") and "items" in document:
        # The API server omits apiVersion and kind from the items of a typed list.
        item_type = {
            "apiVersion": document.get("apiVersion"),
            "kind": document["kind"].removesuffix("List") or None,
        }
        for item in _flatten_lists(document["items"]):
            yield item_type | item if isinstance(item, dict) else item
    elif document is not None:
        yield document


def _load_yaml_documents(content: bytes) -> list[Any]:
    _check_size(content)
    return list(yaml.load_all(content, _Loader))


def _check_size(content: bytes) -> None:
    """Raise ValueError if the YAML `content` exceeds the limit on nesting depth or alias expansion.

    This must run before loading, because libyaml's loader recurses in C without a limit.
    """
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    event_count = expanded_count = 0
    for event in yaml.parse(content, _Loader):
        event_count += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, event_count))
            size_by_anchor[event.anchor] = _MAX_ALIAS_EXPANSION + 1
            if len(open_collections) > _MAX_NESTING_DEPTH:
                raise ValueError(f"nested more than {_MAX_NESTING_DEPTH} levels deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            size_by_anchor[anchor] = event_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            event_count += size_by_anchor.get(event.anchor, 0)
            expanded_count += size_by_anchor.get(event.anchor, 0)
            if expanded_count > _MAX_ALIAS_EXPANSION:
                raise ValueError(f"YAML aliases expand to more than {_MAX_ALIAS_EXPANSION:,} values")
