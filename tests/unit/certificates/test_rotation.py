"""Certificate rotation on a simulated clock, checked by an independent verifier."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from webhook.certificates.rotation import CertificateSpec, rotate_certificates

HOST = "muster.muster-system.svc"
START_TIME, DAY_SECONDS = 1_800_000_000.5, 86400
SPEC = CertificateSpec(
    hosts=[HOST], ca_lifetime_seconds=365 * DAY_SECONDS, leaf_lifetime_seconds=90 * DAY_SECONDS
)


def is_trusted(bundle, certificate, now, host=HOST):
    policy = PolicyBuilder().store(Store(x509.load_pem_x509_certificates(bundle)))
    verifier = policy.time(datetime.fromtimestamp(now, UTC)).build_server_verifier(x509.DNSName(host))
    try:
        verifier.verify(x509.load_pem_x509_certificate(certificate), [])
    except VerificationError:
        return False
    return True


@pytest.mark.parametrize(
    ("ca_lifetime", "leaf_lifetime"),
    [(365 * DAY_SECONDS, 90 * DAY_SECONDS), (90, 30), (30, 30), (60, 600), (200, 45)],
)
def test_rotation_tolerates_peers_one_step_behind(ca_lifetime, leaf_lifetime):
    spec = CertificateSpec(hosts=[HOST], ca_lifetime_seconds=ca_lifetime, leaf_lifetime_seconds=leaf_lifetime)
    step = min(ca_lifetime, leaf_lifetime) / 30
    now, published_bundle = START_TIME, None
    data = rotate_certificates({}, spec, now, is_published=False)
    ca_keys = set()
    while now < START_TIME + 2.2 * ca_lifetime:
        now += step
        previous, data = (
            data,
            rotate_certificates(data, spec, now, is_published=published_bundle == data["ca.crt"]),
        )
        published_bundle = previous["ca.crt"]
        for bundle in {previous["ca.crt"], data["ca.crt"]}:
            for served in {previous["tls.crt"], data["tls.crt"]}:
                assert is_trusted(bundle, served, now), f"{now - START_TIME:.1f} s in"
        assert data["ca.crt"].count(b"BEGIN") <= 2
        ca_keys.add(data["ca.key"])
    assert len(ca_keys) == 4


@pytest.fixture
def data():
    return rotate_certificates({}, SPEC, START_TIME, is_published=False)


def test_leaf_is_renewed_at_two_thirds_of_lifetime(data):
    assert rotate_certificates(data, SPEC, START_TIME + 59 * DAY_SECONDS, is_published=True) is data
    later = rotate_certificates(data, SPEC, START_TIME + 61 * DAY_SECONDS, is_published=True)
    assert {key for key in data if data[key] != later[key]} == {"tls.crt", "tls.key"}


def test_new_ca_signs_only_after_publication(data):
    data = rotate_certificates(data, SPEC, START_TIME + 240 * DAY_SECONDS, is_published=True)
    data = rotate_certificates(data, SPEC, START_TIME + 244 * DAY_SECONDS, is_published=True)
    assert data["ca.crt"].count(b"BEGIN") == 2
    assert rotate_certificates(data, SPEC, START_TIME + 245 * DAY_SECONDS, is_published=False) is data
    assert (
        rotate_certificates(data, SPEC, START_TIME + 245 * DAY_SECONDS, is_published=True)["tls.crt"]
        != data["tls.crt"]
    )


@pytest.mark.parametrize("key", ["ca.crt", "ca.key", "tls.crt", "tls.key"])
@pytest.mark.parametrize("content", [None, b"", b"garbage"])
def test_corrupt_secret_is_repaired_in_one_step(data, key, content):
    corrupt = {name: value for name, value in (data | {key: content}).items() if value is not None}
    repaired = rotate_certificates(corrupt, SPEC, START_TIME + 1, is_published=True)
    assert b"BEGIN" in repaired[key]
    assert is_trusted(repaired["ca.crt"], repaired["tls.crt"], START_TIME + 1)
    assert key == "ca.crt" or is_trusted(data["ca.crt"], repaired["tls.crt"], START_TIME + 1)


def test_expired_ca_and_leaf_are_replaced_in_one_step(data):
    now = START_TIME + 999 * DAY_SECONDS
    data = rotate_certificates(data, SPEC, now, is_published=True)
    assert is_trusted(data["ca.crt"], data["tls.crt"], now)


def test_new_host_gets_leaf_from_same_ca(data):
    reissued = rotate_certificates(
        data, replace(SPEC, hosts=["other.svc"]), START_TIME + 1, is_published=True
    )
    assert is_trusted(data["ca.crt"], reissued["tls.crt"], START_TIME + 1, "other.svc")
