"""Each command loads only the libraries that it needs."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "forbidden_modules"),
    [
        # gevent must patch before ssl is imported.
        ("webhook.cli", {"ssl", "gevent", "flask", "cryptography", "kubernetes", "yaml"}),
        ("webhook.cli, webhook.server.serve", {"prettytable", "cel", "oauthlib", "pydantic", "requests"}),
    ],
)
def test_command_imports_only_its_own_libraries(modules, forbidden_modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not forbidden_modules.intersection(result.stdout.split())


def test_deferred_kubernetes_imports_resolve():
    """The deferred imports include those that refresh an OIDC token."""
    code = """
import sys, webhook.kube.client
for module in [module for name, module in sys.modules.items() if name.startswith("kubernetes.config")]:
    for name in dir(module):
        getattr(module, name)
print(sys.modules["kubernetes.config.kube_config"].oauthlib.oauth2.__name__, sys.get_lazy_imports())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "oauthlib.oauth2 normal\n", result.stderr
