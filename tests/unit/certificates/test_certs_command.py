"""`muster certs`, which writes a CA and a serving certificate for local use."""

import ssl

import pytest
from click.testing import CliRunner
from cryptography import x509

from webhook.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_certs(*arguments):
    return CliRunner().invoke(main, ["certs", *arguments], catch_exceptions=False)


def test_certs_writes_key_pair_signed_by_its_ca(tmp_path):
    assert run_certs("--host", "muster.test").exit_code == 0
    output_directory = tmp_path / "certs"
    ca, leaf = (
        x509.load_pem_x509_certificate((output_directory / name).read_bytes())
        for name in ("ca.crt", "tls.crt")
    )
    leaf.verify_directly_issued_by(ca)
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
        output_directory / "tls.crt", output_directory / "tls.key"
    )
    hosts = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(host.value) for host in hosts} == {"localhost", "127.0.0.1", "::1", "muster.test"}
    assert sorted(file.name for file in output_directory.iterdir()) == ["ca.crt", "tls.crt", "tls.key"]
    assert (output_directory / "tls.key").stat().st_mode & 0o077 == 0


def test_certs_reports_unwritable_directory(tmp_path):
    (tmp_path / "taken").touch()
    result = run_certs("--dir", "taken")
    assert result.exit_code == 2
    assert "taken" in result.stderr
