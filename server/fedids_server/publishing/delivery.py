"""The delivery to each connected site of the current model, or of the one that it pins."""

import asyncio
import logging

from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.dispatch import TaskDispatcher, sanitize_site_text
from fedids_server.membership.client_manager import ClientConnection, ClientManager
from fedids_server.publishing.registry import ModelRegistry

log = logging.getLogger(__name__)
RETRY_SECONDS = 60  # after a site failed to save its model, for example on a full disk


class ModelDelivery:
    def __init__(
        self, clients: ClientManager, dispatcher: TaskDispatcher, registry: ModelRegistry
    ) -> None:
        self._clients, self._dispatcher, self._registry = clients, dispatcher, registry
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._rejected_offers: dict[str, tuple[ClientConnection, bytes, bool]] = {}
        self._retry()

    def start(self, name: str) -> None:
        if name not in self._jobs or self._jobs[name].done():
            self._jobs[name] = asyncio.create_task(self._deliver(name))

    def start_all(self) -> None:
        for name in self._clients.get_connections():
            self.start(name)

    async def finish(self) -> None:
        """Wait for every site within its grace period, and for the deliveries in progress."""
        while set(self._clients.list_available()) - self._clients.get_connections().keys():
            await self._clients.changes.wait()
        while pending := [job for job in self._jobs.values() if not job.done()]:
            await asyncio.gather(*pending)

    def stop(self) -> None:
        self._retry_timer.cancel()
        for job in self._jobs.values():
            job.cancel()

    def _retry(self) -> None:
        self.start_all()
        self._retry_timer = asyncio.get_running_loop().call_later(RETRY_SECONDS, self._retry)

    async def _deliver(self, name: str) -> None:
        failed: ClientConnection | None = None
        while (connection := self._clients.get_connection(name)) and connection is not failed:
            site, pin = self._dispatcher.status.get_site(name), connection.hello.pinned_model
            model = self._registry.get(pin) if pin else self._registry.current
            if not model:
                if pin:
                    site.problem = f"pinned to model {pin}, which this server does not have"
                return
            if connection.hello.model_sha256 == model.sha256:
                site.model, site.kept = model.number, ""
                return
            is_forced = bool(pin) or model.number == self._registry.decision.chosen
            offer = connection, model.sha256, is_forced
            if self._rejected_offers.get(name) == offer:
                return
            task = pb.Task(deliver=pb.Task.Deliver(model_file=model.content, insist=is_forced))
            replies = await self._dispatcher.collect({name: task}, lambda _, reply: reply.kept)
            if name not in replies:
                failed = connection
            elif reason := sanitize_site_text(replies[name]):
                self._rejected_offers[name] = offer
                site.kept = f"model {model.number} is clearly worse on its own flows: {reason}"
                log.warning("%s keeps its model, since %s.", name, site.kept)
            else:
                connection.hello.model_sha256 = model.sha256
