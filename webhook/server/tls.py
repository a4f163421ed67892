"""The serving certificate, reloaded when its files change."""

import logging
import ssl
import time
from pathlib import Path

from cryptography import x509

from webhook.kube.tls_socket import TlsSocket

log = logging.getLogger(__name__)


class ServingCertificate:
    def __init__(self, *, certificate_file: Path, key_file: Path, client_ca_file: Path | None) -> None:
        self._certificate_file = certificate_file
        self._key_file = key_file
        self._client_ca_file = client_ca_file
        self._file_versions: object = None
        self._context: ssl.SSLContext | None = None
        self._expires_at = 0.0

    def load_files(self) -> None:
        """Build the TLS context from the files, or raise OSError or ValueError."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.sslsocket_class = TlsSocket
        certificate = x509.load_pem_x509_certificate(self._certificate_file.read_bytes())
        context.load_cert_chain(self._certificate_file, self._key_file, password="")
        if self._client_ca_file:
            # The kubelet's probes present no certificate, so the application requires one per route.
            context.verify_mode = ssl.CERT_OPTIONAL
            context.load_verify_locations(self._client_ca_file)
        self._context, self._expires_at = context, certificate.not_valid_after_utc.timestamp()

    def load_context(self) -> ssl.SSLContext | None:
        """Reload the files if they changed, and return the last context that loaded, or None."""
        try:
            stats = [
                path.stat() for path in (self._certificate_file, self._key_file, self._client_ca_file) if path
            ]
            file_versions = [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]
            if file_versions != self._file_versions:
                self._file_versions = file_versions
                self.load_files()
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("cannot load the new certificate", extra={"cause": str(error)})
        return self._context

    def load_expiry_time(self) -> float:
        """Reload the files if they changed, and return `notAfter` in epoch seconds, or 0.0 if none loaded."""
        self.load_context()
        return self._expires_at

    def is_valid(self) -> bool:
        return time.time() < self.load_expiry_time()
