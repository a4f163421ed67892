"""Generates PEM-encoded certificates and keys."""

import ipaddress
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# `notBefore` is backdated so that a client whose clock is behind accepts a new certificate.
BACKDATE_SECONDS = 3600
_DEVELOPMENT_LIFETIME_SECONDS = 365 * 86400
_KEY_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


class KeyPair(NamedTuple):
    certificate: bytes
    key: bytes


class _Principal(NamedTuple):
    """The subject or the issuer of a certificate."""

    name: x509.Name
    key: ec.EllipticCurvePrivateKey


def generate_ca(now: float, lifetime_seconds: float) -> KeyPair:
    # The name is unique because the old and the new CA share a bundle during rotation.
    ca = _generate_principal(f"muster-ca-{os.urandom(4).hex()}")
    builder = _create_builder(
        subject=ca, issuer=ca, now=now, lifetime_seconds=lifetime_seconds, key_usage="key_cert_sign"
    ).add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _sign_certificate(builder, subject=ca, issuer=ca)


def generate_serving_pair(ca: KeyPair, hosts: Sequence[str], now: float, lifetime_seconds: float) -> KeyPair:
    """Return a serving certificate for `hosts` that is signed by `ca` and expires no later than it."""
    ca_certificate = x509.load_pem_x509_certificate(ca.certificate)
    subject = _generate_principal("muster")
    issuer = _Principal(ca_certificate.subject, parse_private_key(ca.key))
    lifetime_seconds = min(lifetime_seconds, ca_certificate.not_valid_after_utc.timestamp() - now)
    builder = _create_builder(
        subject=subject,
        issuer=issuer,
        now=now,
        lifetime_seconds=lifetime_seconds,
        key_usage="digital_signature",
    )
    builder = (
        builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(parse_general_name, hosts)), critical=False)
    )
    return _sign_certificate(builder, subject=subject, issuer=issuer)


def write_development_certificates(directory: Path, hosts: Sequence[str], now: float) -> None:
    """Write ca.crt, tls.crt and tls.key to `directory`. The CA's key is discarded to prevent misuse."""
    ca = generate_ca(now, _DEVELOPMENT_LIFETIME_SECONDS)
    pair = generate_serving_pair(ca, hosts, now, _DEVELOPMENT_LIFETIME_SECONDS)
    directory.mkdir(parents=True, exist_ok=True)
    write_private_file(directory / "tls.key", pair.key)
    (directory / "tls.crt").write_bytes(pair.certificate)
    (directory / "ca.crt").write_bytes(ca.certificate)


def write_private_file(path: Path, content: bytes) -> None:
    """Atomically replace `path` with a file of mode 0600."""
    temporary_path = path.with_suffix(".new")
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(0o600)
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def parse_private_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError(f"expected an elliptic curve private key, got {type(key).__name__}")
    return key


def parse_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _generate_principal(common_name: str) -> _Principal:
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    return _Principal(name, ec.generate_private_key(ec.SECP256R1()))


def _create_builder(
    *, subject: _Principal, issuer: _Principal, now: float, lifetime_seconds: float, key_usage: str
) -> x509.CertificateBuilder:
    subject_key, issuer_key = subject.key.public_key(), issuer.key.public_key()
    # Strict verifiers, such as Python's, require the key identifiers and the key usage.
    return (
        x509.CertificateBuilder()
        .subject_name(subject.name)
        .issuer_name(issuer.name)
        .public_key(subject_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(now - BACKDATE_SECONDS, UTC))
        .not_valid_after(datetime.fromtimestamp(now + lifetime_seconds, UTC))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject_key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key), critical=False)
        .add_extension(x509.KeyUsage(**{usage: usage == key_usage for usage in _KEY_USAGES}), critical=True)
    )


def _sign_certificate(
    builder: x509.CertificateBuilder, *, subject: _Principal, issuer: _Principal
) -> KeyPair:
    pem = serialization.Encoding.PEM
    return KeyPair(
        builder.sign(issuer.key, hashes.SHA256()).public_bytes(pem),
        subject.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
