"""Inspects muster's certificates as a client, and issues certificates like those an operator provides."""

import base64
import datetime
import socket
import ssl

import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandbox.install import NAME, NAMESPACE

SERVICE_HOSTNAME = f"{NAME}.{NAMESPACE}.svc"
WEBHOOK_CONFIGURATION_KINDS = ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
PEM = serialization.Encoding.PEM


def read_tls_secret(muster):
    """Return the decoded files of the managed Secret, by name."""
    data = muster.api.get("Secret", f"{NAME}-tls").get("data", {})
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def get_ca_bundles(muster):
    """Return the distinct caBundles of all webhooks in both configurations."""
    webhooks = [
        webhook for kind in WEBHOOK_CONFIGURATION_KINDS for webhook in muster.api.get(kind, NAME)["webhooks"]
    ]
    return {base64.b64decode(webhook["clientConfig"].get("caBundle", "")).decode() for webhook in webhooks}


def fetch_served_certificate(replica, bundle):
    """Return the certificate that `replica` serves, or None unless `bundle` verifies it for the Service."""
    context = ssl.create_default_context(cadata=bundle)
    try:
        with (
            socket.create_connection((replica.host, replica.port), timeout=10) as tcp_socket,
            context.wrap_socket(tcp_socket, server_hostname=SERVICE_HOSTNAME) as connection,
        ):
            return x509.load_der_x509_certificate(connection.getpeercert(binary_form=True))
    except ssl.SSLCertVerificationError:
        return None


def create_connection_pool(replica, bundle):
    """Return a connection pool to `replica` that trusts `bundle` and sends no client certificate."""
    context = ssl.create_default_context(cadata=bundle)
    options = {"ssl_context": context, "server_hostname": SERVICE_HOSTNAME, "retries": False, "timeout": 10}
    return urllib3.HTTPSConnectionPool(replica.host, replica.port, **options)


class CertificateAuthority:
    """A CA with the certificate `pem`. `key_identifiers=False` imitates the CAs of older clusters."""

    def __init__(self, name, key_identifiers=True):
        self._key, self._name = ec.generate_private_key(ec.SECP256R1()), name
        self._key_identifiers = key_identifiers
        key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.pem = self._sign_certificate(
            name, self._key, x509.BasicConstraints(ca=True, path_length=0), key_usage
        )

    def issue_certificate(self, name):
        """Return the files of a TLS Secret for a server or client with the DNS name `name`."""
        key = ec.generate_private_key(ec.SECP256R1())
        key_pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        certificate = self._sign_certificate(name, key, x509.SubjectAlternativeName([x509.DNSName(name)]))
        return {"tls.crt": certificate, "tls.key": key_pem.decode()}

    def _sign_certificate(self, name, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        issuer, subject = (
            x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in (self._name, name)
        )
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, now - day, now + day)
        if self._key_identifiers:
            extensions += (
                x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            )
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM).decode()
