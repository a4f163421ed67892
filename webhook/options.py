"""The options of `muster serve`."""

from dataclasses import dataclass
from pathlib import Path

from webhook.api.policy import Policy


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Fields are named after their flags, as click passes them. Durations are in seconds."""

    host: str
    port: int
    metrics_port: int
    workers: int
    drain: float
    # False in standalone mode, which has no API server.
    in_cluster: bool
    kubeconfig: str | None
    namespace: str
    name: str
    follow_registration: bool
    sweep_interval: float
    # None when muster manages its own certificates.
    cert_dir: Path | None
    client_ca: Path | None
    ca_lifetime: float
    cert_lifetime: float
    policy: Policy
