"""etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback.

    with ControlPlane() as control_plane, FakeKubelet(control_plane.api):
        control_plane.api.create(manifests.build_node("gpu-0", gpus=4))
        print(control_plane.run_kubectl("get", "nodes").stdout)

The PodNodeSelector admission plugin is enabled, so a namespace can restrict its pods to a node pool
(`manifests.build_namespace(pool=...)`). Pods need no ServiceAccount, and nodes need no heartbeat.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess

import urllib3
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandbox import binaries
from sandbox.api import Api, wait_until
from sandbox.process import Process, create_temporary_directory, find_free_port

USERS = ("admin", "system:kube-controller-manager", "system:kube-scheduler")
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "None", "users": [*USERS[1:], "system:apiserver"]}, {"level": "Metadata"}],
}


class ControlPlane:
    """A context manager with `api` (an admin client), `url`, `ca_file`, `kubeconfig` and `directory` (logs).

    `audit` enables `list_audit_events`. `apiserver_flags` are appended to the API server's command line.
    """

    host = "127.0.0.1"

    def __init__(
        self, *, scheduler=True, controller_manager=True, audit=False, apiserver_flags=(), feature_gates=""
    ):
        self._has_scheduler, self._has_controller_manager = scheduler, controller_manager
        self._has_audit_log, self._apiserver_flags = audit, list(apiserver_flags)
        self._tokens = {user: secrets.token_hex(16) for user in USERS}
        self._feature_gate_flags = [f"--feature-gates={feature_gates}"] if feature_gates else []
        self.processes = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.directory = stack.enter_context(create_temporary_directory())
            stack.callback(lambda: [process.kill() for process in self.processes.values()])
            self.service_range = self._choose_service_range(stack)
            self.port = find_free_port()
            self.url = f"https://{self.host}:{self.port}"
            self.ca_file = self.directory / "apiserver.crt"
            self._write_credentials()
            self._start_etcd()
            self.api = Api(self.url, self._tokens["admin"], self.ca_file)
            stack.callback(self.api.close)
            self.start_apiserver()
            self.kubeconfig = self.write_kubeconfig("admin", self._tokens["admin"])
            if self._has_scheduler:
                self._start_component("kube-scheduler")
            self.restart_controller_manager()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def write_kubeconfig(self, name, token, server=None):
        """Write a kubeconfig for `token` and return its path. `server` overrides the API server's URL."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": name}}],
            "current-context": "sandbox",
        }
        path = self.directory / f"{name}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def create_token(self, namespace, service_account):
        """Return a token for `service_account` that is valid for 24 hours."""
        path = self.api.build_path("ServiceAccount", service_account, namespace) + "/token"
        response = self.api.send_request("POST", path, {"spec": {"expirationSeconds": 86400}})
        return response.json()["status"]["token"]

    def run_kubectl(self, *args, **options):
        """Run kubectl as the admin. `options` are those of `_run_program`."""
        return self._run_program("kubectl", *args, **options)

    def run_helm(self, *args, version=4, **options):
        """Run Helm `version` 3 or 4 as the admin. `options` are those of `_run_program`."""
        return self._run_program({3: "helm3", 4: "helm"}[version], *args, **options)

    def _run_program(self, program, *args, input=None, check=True, timeout=120):
        """Return a text `CompletedProcess`. If `check`, a failure raises RuntimeError with its output."""
        env = {"PATH": os.environ["PATH"], "HOME": str(self.directory), "KUBECONFIG": str(self.kubeconfig)}
        command = [binaries.get_program_path(program), *map(str, args)]
        result = subprocess.run(
            command, input=input, env=env, capture_output=True, text=True, timeout=timeout
        )
        if check and result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
        return result

    def list_audit_events(self, user):
        """Return one audit event per request by `user`, with `verb`, `objectRef` and `responseStatus`."""
        with open(self.directory / "audit.log") as log:
            events = [json.loads(line) for line in log if user in line and line.endswith("\n")]
        return list(
            {event["auditID"]: event for event in events if event["user"].get("username") == user}.values()
        )

    def stop_apiserver(self):
        """Kill the API server, which breaks all its connections."""
        self.processes["kube-apiserver"].kill()

    def start_apiserver(self):
        """Start the API server, always on the same port, and wait until it is ready."""
        key_file = self.directory / "service-account.key"
        audit_flags = [
            f"--audit-policy-file={self.directory}/audit.json",
            f"--audit-log-path={self.directory}/audit.log",
        ]
        process = self._start_process(
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            f"--secure-port={self.port}",
            f"--cert-dir={self.directory}",
            f"--token-auth-file={self.directory}/tokens.csv",
            f"--service-account-key-file={key_file}",
            f"--service-account-signing-key-file={key_file}",
            f"--service-cluster-ip-range={self.service_range}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            "--authorization-mode=RBAC",
            *self._get_node_flags("kube-apiserver"),
            *([*audit_flags, "--audit-log-maxsize=10000"] if self._has_audit_log else []),
            *self._feature_gate_flags,
            *self._apiserver_flags,
        )
        wait_until(
            lambda: process.check_running() or self.api.send_request("GET", "/readyz"),
            120,
            description="the API server",
        )

    def restart_apiserver(self):
        self.stop_apiserver()
        self.start_apiserver()

    def restart_controller_manager(self):
        """Make the garbage collector discover new CRDs now, instead of at its next 30 s resync."""
        if not self._has_controller_manager:
            return
        if previous_process := self.processes.get("kube-controller-manager"):
            previous_process.kill()
            self.api.delete("ServiceAccount", "default", "default")
        process = self._start_component(
            "kube-controller-manager", *self._get_node_flags("kube-controller-manager")
        )
        wait_until(
            lambda: process.check_running() or self.api.get("ServiceAccount", "default", "default"),
            120,
            description="the controller manager",
        )

    def compact_etcd(self):
        """Compact all history, and return the revision that is now the oldest."""
        revision = self._call_etcd("maintenance/status", {})["header"]["revision"]
        self._call_etcd("kv/compaction", {"revision": revision, "physical": True})
        return int(revision)

    def _get_node_flags(self, program):
        """Return the flags that `program` needs for simulated nodes. Override it for real nodes."""
        return {
            "kube-apiserver": [
                "--endpoint-reconciler-type=none",
                "--enable-admission-plugins=PodNodeSelector",
                "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount",
            ],
            "kube-controller-manager": ["--controllers=*,-node-lifecycle-controller"],
        }[program]

    def _choose_service_range(self, stack):
        """Return a loopback CIDR that no other sandbox uses, locked by a socket bound until `stack` exits."""
        lock_socket = stack.enter_context(socket.socket())
        for number in range(256):
            with contextlib.suppress(OSError):
                lock_socket.bind((f"127.77.{number}.1", 14999))
                return f"127.77.{number}.0/24"
        raise OSError("cannot bind any address in 127.77.0.0/16")

    def _call_etcd(self, endpoint, body):
        return urllib3.request(
            "POST", f"{self.etcd_url}/v3/{endpoint}", json=body, timeout=30, retries=False
        ).json()

    def _start_process(self, program, *flags):
        self.processes[program] = Process(
            [binaries.get_program_path(program), *flags], self.directory / f"{program}.log"
        )
        return self.processes[program]

    def _start_component(self, program, *flags):
        kubeconfig = self.write_kubeconfig(program, self._tokens[f"system:{program}"])
        common_flags = [
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=2000",
            "--kube-api-burst=4000",
        ]
        return self._start_process(
            program, f"--kubeconfig={kubeconfig}", *common_flags, *self._feature_gate_flags, *flags
        )

    def _start_etcd(self):
        self.etcd_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
        process = self._start_process(
            "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
            "--log-level=error",
        )
        wait_until(
            lambda: process.check_running() or self._call_etcd("maintenance/status", {}),
            60,
            description="etcd",
        )

    def _write_credentials(self):
        rows = [f"{token},{user},{user},system:masters\n" for user, token in self._tokens.items()]
        (self.directory / "tokens.csv").write_text("".join(rows))
        (self.directory / "audit.json").write_text(json.dumps(AUDIT_POLICY))
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self.directory / "service-account.key").write_bytes(key)
