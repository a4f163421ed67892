"""Persists each namespace's past usage in a ConfigMap, so that a new leader continues from it."""

import logging
from collections.abc import Callable

import gevent
import msgspec

from webhook.api.meta import get_field
from webhook.kube.client import ApiError, Client
from webhook.kube.resources import CONFIG_MAPS
from webhook.options import Options
from webhook.scheduler.accounting import Account, UsageAccounts

log = logging.getLogger(__name__)

# An account changes only when its namespace's allocation does. A crash loses at most this much of that.
_SAVE_INTERVAL_SECONDS = 2
_DATA_KEY = "usage.json"


class UsageCheckpointer:
    def __init__(
        self, client: Client, options: Options, accounts: UsageAccounts, clock: Callable[[], float]
    ) -> None:
        self._client, self._accounts, self._clock = client, accounts, clock
        self._namespace, self._name = options.namespace, f"{options.name}-usage"
        self._saved_text = ""

    def load_usage(self) -> None:
        raw = self._client.find_object(CONFIG_MAPS, self._namespace, self._name)
        text = get_field(msgspec.json.decode(raw), "data", {}).get(_DATA_KEY, "{}") if raw else "{}"
        try:
            self._accounts.restore_accounts(msgspec.json.decode(text, type=dict[str, Account]), self._clock())
        except ValueError as error:
            log.warning("cannot parse usage.json, so past usage starts at 0", extra={"cause": str(error)})

    def run(self) -> None:
        while True:
            gevent.sleep(_SAVE_INTERVAL_SECONDS)
            try:
                self.save_usage()
            except ApiError as error:
                log.warning("cannot save usage.json", extra={"cause": str(error)})

    def save_usage(self) -> None:
        text = msgspec.json.encode(self._accounts.by_namespace).decode()
        if text == self._saved_text:
            return
        body = {"metadata": {"name": self._name}, "data": {_DATA_KEY: text}}
        try:
            self._client.replace(CONFIG_MAPS.build_path(self._namespace, self._name), body)
        except ApiError as error:
            if error.code != 404:
                raise
            self._client.create(CONFIG_MAPS.build_path(self._namespace), body)
        self._saved_text = text
