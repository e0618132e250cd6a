"""The conditions for starting a run, and the number of sites that a round needs."""

import math
import time
from dataclasses import dataclass

from fedids_base.errors import FedidsError
from fedids_server.dispatch import TaskDispatcher
from fedids_server.membership.client_manager import ClientManager
from fedids_server.membership.members import MemberStore
from fedids_server.options import ServerOptions

SETTLE_SECONDS = 10


@dataclass
class QuorumGate:
    options: ServerOptions
    members: MemberStore
    clients: ClientManager
    dispatcher: TaskDispatcher

    def __post_init__(self) -> None:
        quorum, site_count = self.options.quorum or 1, self.options.clients or math.inf
        if quorum > site_count:
            raise FedidsError(f"--quorum is more than --clients: {quorum} > {site_count}.")
        self.update_quorum()

    def update_quorum(self) -> None:
        """Use --quorum, or else half of --clients without the sites that only watch."""
        site_count, (trainers, watchers) = self.options.clients or 1, self.members.count_roles()
        expected = max(1, site_count - watchers, min(site_count, trainers))
        quorum = self.options.quorum or math.ceil(expected / 2)
        self.dispatcher.quorum = self.dispatcher.status.quorum = quorum

    async def wait(self, *, is_first_run: bool) -> None:
        """Wait for all of --clients, or for a quorum and --settle seconds without an arrival."""
        options, clients = self.options, self.clients
        settle = SETTLE_SECONDS if options.settle is None else options.settle
        # Starting sites by hand takes longer than the default settle time.
        needs_all = is_first_run and options.settle is None and not options.quorum
        while True:
            joined, trainers = clients.count_joined(), len(clients.list_available())
            is_full = joined >= (options.clients or math.inf)
            delay = clients.last_arrival + settle - time.monotonic()
            if needs_all and options.clients and not is_full:
                message = f"{joined} of {options.clients} have joined"
            elif trainers < (quorum := self.dispatcher.quorum):
                message = f"{trainers} of {quorum} have joined"
                message += " with flows to train on" if joined > trainers else ""
            elif delay > 0 and not is_full:
                message = "more may still join"
            else:
                return
            self.dispatcher.report_waiting(f"sites: {message}")
            await clients.changes.wait(delay if delay > 0 else None)
