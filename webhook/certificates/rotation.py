"""Computes the next contents of the certificate Secret.

A CA is rotated in three steps: add the new CA to the bundle, serve a certificate that it signed, and remove
the old CA. A propagation delay between the steps lets every replica and API server observe each one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from webhook.certificates.issue import (
    BACKDATE_SECONDS,
    KeyPair,
    generate_ca,
    generate_serving_pair,
    parse_general_name,
    parse_private_key,
)

# `ca.crt` is a bundle with the newest CA first, and `ca.key` is the newest CA's key.
type SecretData = Mapping[str, bytes]

_RENEWAL_LIFETIME_FRACTION = 2 / 3
# Exceeds the read timeout after which a silent watch is restarted.
_MAX_PROPAGATION_DELAY_SECONDS = 120


@dataclass(frozen=True, slots=True, kw_only=True)
class CertificateSpec:
    hosts: Sequence[str]
    ca_lifetime_seconds: float
    leaf_lifetime_seconds: float

    @property
    def min_lifetime_seconds(self) -> float:
        return min(self.ca_lifetime_seconds, self.leaf_lifetime_seconds)


def rotate_certificates(
    data: SecretData, spec: CertificateSpec, now: float, *, is_published: bool
) -> SecretData:
    """Return `data` after the next rotation or repair step, or `data` itself if none is due.

    `is_published` says whether every webhook configuration carries the bundle in `data`.
    """
    cas = [ca for ca in _parse_certificates(data.get("ca.crt")) if now < _get_expiry_time(ca)]
    leaf = find_valid_leaf(data, spec.hosts, now)
    if (
        not cas
        or not _is_key_of(data.get("ca.key"), cas[0])
        or _is_renewal_due(cas[0], spec.ca_lifetime_seconds, now)
    ):
        ca = generate_ca(now, spec.ca_lifetime_seconds)
        data = {**data, "ca.crt": ca.certificate + _encode_bundle(cas), "ca.key": ca.key}
        return data if leaf else _replace_leaf(data, spec, now)
    if leaf is None:
        return _replace_leaf(data, spec, now)
    newest_ca = cas[0]
    delay_seconds = min(_MAX_PROPAGATION_DELAY_SECONDS, spec.min_lifetime_seconds / 10)
    if not _is_signed_by(leaf, newest_ca):
        is_trusted = is_published and now >= _get_issue_time(newest_ca) + delay_seconds
        return _replace_leaf(data, spec, now) if is_trusted else data
    can_extend = _get_expiry_time(leaf) < _get_expiry_time(newest_ca)
    if can_extend and _is_renewal_due(leaf, spec.leaf_lifetime_seconds, now):
        return _replace_leaf(data, spec, now)
    pruned_bundle = _encode_bundle([newest_ca])
    if data["ca.crt"] != pruned_bundle and now >= _get_issue_time(leaf) + delay_seconds:
        return {**data, "ca.crt": pruned_bundle}
    return data


def find_valid_leaf(data: SecretData, hosts: Sequence[str], now: float) -> x509.Certificate | None:
    """Return the certificate in `tls.crt` if it matches `tls.key` and is valid for `hosts` under `ca.crt`."""
    if not (chain := _parse_certificates(data.get("tls.crt"))):
        return None
    leaf, cas = chain[0], _parse_certificates(data.get("ca.crt"))
    alternative_names = [
        *extension.value
        for extension in leaf.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
    ]
    is_valid = (
        now < _get_expiry_time(leaf)
        and all(parse_general_name(host) in alternative_names for host in hosts)
        and _is_key_of(data.get("tls.key"), leaf)
        and any(now < _get_expiry_time(ca) and _is_signed_by(leaf, ca) for ca in cas)
    )
    return leaf if is_valid else None


def _replace_leaf(data: SecretData, spec: CertificateSpec, now: float) -> SecretData:
    ca = KeyPair(data["ca.crt"], data["ca.key"])
    pair = generate_serving_pair(ca, spec.hosts, now, spec.leaf_lifetime_seconds)
    return {**data, "tls.crt": pair.certificate, "tls.key": pair.key}


def _parse_certificates(pem: bytes | None) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem or b"")
    except ValueError:
        return []


def _encode_bundle(cas: Sequence[x509.Certificate]) -> bytes:
    return b"".join(ca.public_bytes(Encoding.PEM) for ca in cas)


def _get_issue_time(certificate: x509.Certificate) -> float:
    # `notBefore` is truncated to seconds, so round up.
    return certificate.not_valid_before_utc.timestamp() + BACKDATE_SECONDS + 1


def _get_expiry_time(certificate: x509.Certificate) -> float:
    return certificate.not_valid_after_utc.timestamp()


def _is_renewal_due(certificate: x509.Certificate, lifetime_seconds: float, now: float) -> bool:
    """Use the shorter of the certificate's lifetime and `lifetime_seconds`, which may have been lowered."""
    issued_at = _get_issue_time(certificate)
    lifetime_seconds = min(lifetime_seconds, _get_expiry_time(certificate) - issued_at)
    return now >= issued_at + _RENEWAL_LIFETIME_FRACTION * lifetime_seconds


def _is_key_of(pem: bytes | None, certificate: x509.Certificate) -> bool:
    try:
        return parse_private_key(pem or b"").public_key() == certificate.public_key()
    except ValueError, TypeError, UnsupportedAlgorithm:
        return False


def _is_signed_by(leaf: x509.Certificate, ca: x509.Certificate) -> bool:
    try:
        leaf.verify_directly_issued_by(ca)
    except ValueError, TypeError, InvalidSignature:
        return False
    return True
