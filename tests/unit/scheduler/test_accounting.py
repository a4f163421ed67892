"""Usage accounts for `order: fair`."""

import msgspec

from webhook.scheduler.accounting import Account, UsageAccounts


def test_account_keeps_its_stored_json_keys():
    stored = b'{"at":1.0,"used":{"cpu":2.0},"held":{"cpu":3}}'
    account = Account(updated_at=1.0, usage={"cpu": 2.0}, allocated={"cpu": 3})
    assert msgspec.json.encode(account) == stored
    assert msgspec.json.decode(stored, type=Account) == account


def test_only_pruning_removes_idle_decayed_accounts():
    accounts = UsageAccounts(half_life_seconds=10)
    for namespace in ("running", "recent", "old"):
        accounts.add_allocation(namespace, {"cpu": 1}, 1, now=0)
    accounts.add_allocation("old", {"cpu": 1}, -1, now=10)
    accounts.add_allocation("recent", {"cpu": 1}, -1, now=990)
    assert accounts.compute_shares({"cpu": 4}, now=1000).get_share("old") == 0
    assert accounts.by_namespace.keys() == {"running", "recent", "old"}
    accounts.prune_accounts(now=1000)
    assert accounts.by_namespace.keys() == {"running", "recent"}
