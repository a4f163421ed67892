"""Each namespace's exponentially decayed resource usage, and the fair shares for `order: fair`."""

from collections.abc import Mapping
from math import log

from msgspec import Struct, field

# Allocations are charged this long in advance, so that a burst of admissions affects the order immediately.
_ADVANCE_CHARGE_SECONDS = 600
# Decayed usage of this amount or less is dropped.
_NEGLIGIBLE_UNIT_SECONDS = 1e-3


class Account(Struct, gc=False):
    """One namespace's usage. The explicit field names are the keys of the stored usage.json."""

    updated_at: float = field(name="at")
    # Unit-seconds by resource, decayed up to `updated_at`.
    usage: dict[str, float] = field(name="used", default_factory=dict)
    # Units by resource that have been allocated since `updated_at`.
    allocated: dict[str, int] = field(name="held", default_factory=dict)


class FairShares:
    """Each namespace's usage during one scheduling cycle."""

    def __init__(
        self, usage: dict[str, dict[str, float]], capacity: Mapping[str, int], advance_seconds: float
    ) -> None:
        self._usage = usage
        self._capacity = capacity
        self._advance_seconds = advance_seconds

    def get_share(self, namespace: str) -> float:
        """Return the dominant share of `namespace`: its highest usage-to-capacity ratio of any resource."""
        usage, capacity = self._usage.get(namespace, {}), self._capacity
        return max(
            (usage[resource] / capacity[resource] for resource in usage if capacity.get(resource)), default=0
        )

    def charge_pods(self, namespace: str, requests: Mapping[str, int], pod_count: int) -> None:
        """Charge `namespace` in advance for `pod_count` pods with `requests`."""
        usage = self._usage.setdefault(namespace, {})
        for resource, amount in requests.items():
            usage[resource] = usage.get(resource, 0) + amount * pod_count * self._advance_seconds


class UsageAccounts:
    def __init__(self, half_life_seconds: float) -> None:
        self.by_namespace: dict[str, Account] = {}
        self._half_life_seconds = half_life_seconds

    def restore_accounts(self, stored: Mapping[str, Account], now: float) -> None:
        """Load the usage that a previous leader `stored`. Keep the allocations of the current pods."""
        for namespace, account in stored.items():
            allocated = self.by_namespace[namespace].allocated if namespace in self.by_namespace else {}
            self.by_namespace[namespace] = Account(now, self._compute_usage(account, now), allocated)

    def add_allocation(self, namespace: str, requests: Mapping[str, int], pod_count: int, now: float) -> None:
        """Allocate `requests` for `pod_count` pods to `namespace` from `now`. A negative count releases."""
        account = self.by_namespace.setdefault(namespace, Account(now))
        if now > account.updated_at:
            account.usage, account.updated_at = self._compute_usage(account, now), now
        for resource, amount in requests.items():
            account.allocated[resource] = account.allocated.get(resource, 0) + amount * pod_count
            if not account.allocated[resource]:
                del account.allocated[resource]

    def prune_accounts(self, now: float) -> None:
        """Remove the accounts that have no allocation and negligible usage at `now`."""
        self.by_namespace = {
            namespace: account
            for namespace, account in self.by_namespace.items()
            if account.allocated
            or max(account.usage.values(), default=0) * self._compute_decay(account, now)
            > _NEGLIGIBLE_UNIT_SECONDS
        }

    def compute_shares(self, capacity: Mapping[str, int], now: float) -> FairShares:
        usage = {
            namespace: self._compute_usage(account, now) for namespace, account in self.by_namespace.items()
        }
        shares = FairShares(usage, capacity, min(_ADVANCE_CHARGE_SECONDS, self._half_life_seconds))
        for namespace, account in self.by_namespace.items():
            shares.charge_pods(namespace, account.allocated, 1)
        return shares

    def _compute_decay(self, account: Account, now: float) -> float:
        """Return the fraction of `account.usage` that remains at `now`."""
        decay: float = 0.5 ** (max(0, now - account.updated_at) / self._half_life_seconds)
        return decay

    def _compute_usage(self, account: Account, now: float) -> dict[str, float]:
        """Return the unit-seconds of `account` at `now`, including those accrued since `updated_at`."""
        decay = self._compute_decay(account, now)
        accrued_seconds = (1 - decay) * self._half_life_seconds / log(2)
        usage = {
            resource: account.usage.get(resource, 0) * decay
            + account.allocated.get(resource, 0) * accrued_seconds
            for resource in account.usage.keys() | account.allocated.keys()
        }
        return {resource: amount for resource, amount in usage.items() if amount > _NEGLIGIBLE_UNIT_SECONDS}
