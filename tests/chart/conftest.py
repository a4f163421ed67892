import json
import subprocess

import pytest
import yaml

from sandbox import binaries


class RenderedChart:
    """The output of `helm template`."""

    def __init__(self, text):
        self.text = text
        self.objects = [obj for obj in yaml.load_all(text, yaml.CSafeLoader) if obj]

    def list_objects(self, kind):
        return [obj for obj in self.objects if obj["kind"] == kind]

    def get(self, kind, name="muster"):
        (match,) = [obj for obj in self.list_objects(kind) if obj["metadata"]["name"] == name]
        return match

    @property
    def server_template(self):
        return self.get("Deployment")["spec"]["template"]

    @property
    def uninstaller_template(self):
        return self.get("Job", "muster-uninstall")["spec"]["template"]

    def get_env(self, template=None):
        (container,) = (template or self.server_template)["spec"]["containers"]
        return {variable["name"]: variable["value"] for variable in container["env"]}

    @property
    def webhooks(self):
        """The webhooks, keyed by path and short name, such as `/mutate pods`."""
        configurations = self.list_objects("MutatingWebhookConfiguration") + self.list_objects(
            "ValidatingWebhookConfiguration"
        )
        return {
            f"{hook['clientConfig']['service']['path']} {hook['name'].removesuffix('.muster.dev')}": hook
            for configuration in configurations
            for hook in configuration["webhooks"]
        }

    def get_verbs(self, group, resource, kind="ClusterRole", name="muster"):
        return {
            verb
            for rule in self.get(kind, name)["rules"]
            if group in rule["apiGroups"] and resource in rule["resources"]
            for verb in rule["verbs"]
        }


@pytest.fixture(params=["helm3", "helm"], ids=["helm3", "helm4"])
def helm(request):
    def run_helm(*arguments, **values):
        command = [binaries.get_program_path(request.param), *arguments, binaries.ROOT / "charts/muster"]
        command += ["--namespace=ops", "--values=-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)

    return run_helm


@pytest.fixture
def render(helm):
    def render_chart(release="muster", **values):
        result = helm("template", release, **values)
        assert result.returncode == 0, result.stderr
        return RenderedChart(result.stdout)

    return render_chart
