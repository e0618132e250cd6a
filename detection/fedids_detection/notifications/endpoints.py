"""The destinations of `--notify`. A URL may hold a secret, so no message or log contains one."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fedids_base.errors import FedidsError
from fedids_detection.notifications.events import Event

TIMEOUT_SECONDS = 10
WEBHOOK_FORMAT = 1
# Discord parses mentions and masked links even in plain text, such as a device's DHCP host name.
_DISCORD_MARKUP = re.compile(r"@(?=everyone|here)|<(?=@)|\](?=\()")


class DeliveryError(Exception):
    """A failed delivery, whose message is safe to log."""


class Endpoint(ABC):
    batch_size = 100  # the maximum number of events in one delivery
    interval = 1.0  # seconds after a delivery, during which new events form the next group

    def __init__(self, url: str, name: str) -> None:
        self.name, self.digest = name, hashlib.sha256(url.encode(errors="replace")).hexdigest()

    @abstractmethod
    def send(self, events: list[Event]) -> None: ...


class WebhookEndpoint(Endpoint):
    def __init__(self, url: str, name: str) -> None:
        import requests

        super().__init__(url, name)
        requests.Request("POST", url).prepare()  # raises ValueError if `url` is invalid
        self._url = url

    def send(self, events: list[Event]) -> None:
        import requests

        body: dict[str, Any] = {"format": WEBHOOK_FORMAT, "events": events}
        # A redirect would turn the POST into a GET without the events.
        with requests.post(
            self._url, json=body, timeout=TIMEOUT_SECONDS, allow_redirects=False, stream=True
        ) as response:
            if not 200 <= response.status_code < 300:
                raise DeliveryError(f"HTTP status {response.status_code}")


class AppriseEndpoint(Endpoint):
    batch_size, interval = 20, 10.0

    def __init__(self, url: str, name: str) -> None:
        import apprise

        super().__init__(url, name)
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(app_id="fedids"))
        if not (service := apprise.Apprise.instantiate(url, asset=self._apprise.asset)):
            raise ValueError
        service.overflow_mode = apprise.OverflowMode.SPLIT  # otherwise a long group is truncated
        self._apprise.add(service)
        self._is_discord = service.service_name == "Discord"
        if url.lower().startswith(("syslog:", "rsyslog:")):  # a log record holds one event
            self.batch_size, self.interval = 1, 0

    def send(self, events: list[Event]) -> None:
        title = f"fedids: {len(events)} events" if len(events) > 1 else "fedids"
        body = "\n\n".join(event["message"] for event in events)
        if self._is_discord:
            body = _DISCORD_MARKUP.sub(r"\g<0> ", body)
        if not self._apprise.notify(body, title, "warning", body_format="text"):
            raise DeliveryError("Apprise reports a failure")


def create_endpoints(urls: Sequence[str]) -> list[Endpoint]:
    endpoints: list[Endpoint] = []
    for number, url in enumerate(dict.fromkeys(map(str.strip, urls)), 1):
        for library in ("apprise", "urllib3"):  # both log URLs
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        is_webhook = url.lower().startswith(("http://", "https://"))
        name = f"--notify URL number {number}"
        try:
            endpoints.append((WebhookEndpoint if is_webhook else AppriseEndpoint)(url, name))
        except ValueError:
            remedy = "give an http(s):// URL or an Apprise URL, such as mailto:// or syslog://."
            raise FedidsError(f"{name} is not valid", remedy) from None
    return endpoints
