"""Runs the container of one of the chart's pod templates as a local process."""

import base64
import os
import re
import sys
from pathlib import Path

from sandbox.process import Process

MUSTER_EXECUTABLE = Path(sys.executable).with_name("muster")


class Container:
    """Uses the command, environment, volumes and ServiceAccount of `template`. Volumes are directories."""

    def __init__(self, control_plane, namespace, name, template):
        self._control_plane, self.name = control_plane, name
        self._api = control_plane.api.with_namespace(namespace)
        self._pod_spec, self._container_spec = template["spec"], template["spec"]["containers"][0]
        self.service_account = self._pod_spec.get("serviceAccountName", "default")
        self.grace_period_seconds = self._pod_spec.get("terminationGracePeriodSeconds", 30)
        self.directory = control_plane.directory / name
        self.log = control_plane.directory / f"{name}.log"
        mounts = self._container_spec.get("volumeMounts", [])
        self._mounts = {mount["mountPath"]: self.directory / mount["name"] for mount in mounts}
        for directory in (self.directory, *self._mounts.values()):
            directory.mkdir(exist_ok=True)

    def run(self, *flags, server=None, env=None):
        """Start and return a `Process`. `flags` follow its arguments; `server` overrides the API URL."""
        self.sync_volumes()
        variables = {}
        for variable in self._container_spec.get("env", []):
            variables[variable["name"]] = self._expand_text(self._resolve_variable(variable), variables)
        arguments = [
            *self._container_spec.get("command", ["muster"])[1:],
            *self._container_spec.get("args", []),
        ]
        token = self._control_plane.create_token(self._api.namespace, self.service_account)
        base_env = {
            "PATH": os.environ["PATH"],
            "TMPDIR": str(self._mounts.get("/tmp", self.directory)),
            "MUSTER_KUBECONFIG": str(self._control_plane.write_kubeconfig(self.name, token, server)),
        }
        command = [
            MUSTER_EXECUTABLE,
            *(self._expand_text(argument, variables) for argument in arguments),
            *flags,
        ]
        return Process(command, self.log, env=base_env | variables | (env or {}), cwd=self.directory)

    def sync_volumes(self):
        """Update the files of mounted Secrets and ConfigMaps, as a kubelet does periodically."""
        for volume in self._pod_spec.get("volumes", []):
            if source := volume.get("secret"):
                data = self._api.get("Secret", source["secretName"]).get("data", {})
                files = {key: base64.b64decode(value) for key, value in data.items()}
            elif source := volume.get("configMap"):
                data = self._api.get("ConfigMap", source["name"]).get("data", {})
                files = {key: value.encode() for key, value in data.items()}
            else:
                continue
            for item in source.get("items") or [{"key": key, "path": key} for key in files]:
                path, content = self.directory / volume["name"] / item["path"], files[item["key"]]
                if not path.exists() or path.read_bytes() != content:
                    path.with_name(".new").write_bytes(content)
                    path.with_name(".new").replace(path)

    def _resolve_variable(self, variable):
        if "valueFrom" not in variable:
            return variable.get("value", "")
        fields = {
            "metadata.name": self.name,
            "metadata.namespace": self._api.namespace,
            "spec.serviceAccountName": self.service_account,
            "status.podIP": "127.0.0.1",
        }
        return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def _expand_text(self, text, variables):
        """Return `text` with mount paths mapped to local directories, and `$(NAME)` references expanded."""
        if self._mounts:
            paths = "|".join(map(re.escape, sorted(self._mounts, key=len, reverse=True)))
            text = re.sub(rf"(?:^|(?<==))({paths})(?=/|$)", lambda match: str(self._mounts[match[1]]), text)
        return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)
