"""The commands' handling of arguments and kubeconfigs."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from webhook.cli import main
from webhook.kube.client import create_user_client


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["explain", "train"], "'train' is not KIND/NAME"),
        (["hold", "job/../secrets"], "is not KIND/NAME"),
        (["resume", "job/a?b=c"], "is not KIND/NAME"),
        (["queue", "-n", "a/b"], "'a/b' is not a valid namespace name"),
        (["-n", "A", "queue"], "'A' is not a valid namespace name"),
        (["queue", "--kubeconfig", "absent"], "absent"),
        (["queue"], "there is no kubeconfig at"),
    ],
)
def test_error_names_the_invalid_argument(arguments, expected, tmp_path):
    environment = {"KUBECONFIG": str(tmp_path / "none"), "KUBERNETES_SERVICE_HOST": None}
    result = CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code != 0
    assert expected in result.stderr


@pytest.mark.parametrize(
    ("server", "proxied", "request_line"),
    [
        ("https://127.0.0.1:1", True, "CONNECT 127.0.0.1:1 "),
        ("http://127.0.0.1:1/k8s", True, "GET http://127.0.0.1:1/k8s/apis/muster.dev/"),
        ("{listener}/k8s", False, "/k8s/apis/muster.dev/"),
    ],
)
def test_kubeconfig_proxy_and_server_path_are_used(tmp_path, monkeypatch, server, proxied, request_line):
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(20)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        cluster = {"server": server.format(listener=url)} | ({"proxy-url": url} if proxied else {})
        config = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "current-context": "a",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        command = pool.submit(CliRunner().invoke, main, ["queue", f"--kubeconfig={tmp_path / 'config'}"])
        with listener.accept()[0] as connection:
            assert request_line in connection.recv(4096).decode().splitlines()[0]
        assert "no response from the API server" in command.result().output


def test_kubeconfigs_are_merged_as_in_kubectl(tmp_path, monkeypatch):
    for name in ("a", "b"):
        config = {
            "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"}}],
            "contexts": [{"name": name, "context": {"cluster": name, "namespace": f"of-{name}"}}],
            "current-context": name,
        }
        (tmp_path / name).write_text(json.dumps(config))
    (tmp_path / "empty").touch()
    (tmp_path / "broken").write_text("users: [{token: secret")
    monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / name) for name in ("absent", "empty", "a", "b")))

    assert create_user_client(None, None)[1] == "of-a"
    assert create_user_client(None, "b")[1] == "of-b"
    assert create_user_client(str(tmp_path / "b"), None)[1] == "of-b"
    with pytest.raises(ValueError, match="has no context 'c'"):
        create_user_client(None, "c")
    with pytest.raises(ValueError, match=r"cannot load .*broken: ParserError$"):
        create_user_client(str(tmp_path / "broken"), None)
