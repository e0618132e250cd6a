"""The exclusion of a site: it receives no task for the rest of the run, and is told the reason."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from fedids_common.plan import MIN_GUARDED_SITES
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.checkpoint import RunProgress
from fedids_server.dispatch import SiteTransport, TaskDispatcher
from fedids_server.status import Exclusion, ServerStatus

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FilteredTransport:
    transport: SiteTransport
    excluded: Collection[str]

    def list_available(self) -> list[str]:
        return [name for name in self.transport.list_available() if name not in self.excluded]

    async def send_task(self, name: str, task: pb.Task) -> pb.Reply:
        return await self.transport.send_task(name, task)


def exclude_sites(dispatcher: TaskDispatcher, excluded: Collection[str]) -> TaskDispatcher:
    """Hide the `excluded` sites, and lower the quorum so that an exclusion cannot stop the run."""
    if not excluded:
        return dispatcher
    quorum = max(1, dispatcher.quorum - len(excluded))
    transport = _FilteredTransport(dispatcher.transport, excluded)
    return replace(dispatcher, transport=transport, quorum=quorum)


def keep_if_minority(exclusions: dict[str, Exclusion], site_count: int) -> dict[str, Exclusion]:
    """Drop `exclusions` if they cover half of `site_count`, since either half may be right."""
    return exclusions if len(exclusions) < site_count / 2 else {}


async def notify_excluded(dispatcher: TaskDispatcher, exclusions: Mapping[str, Exclusion]) -> None:
    tasks = {}
    for name, exclusion in exclusions.items():
        log.warning("Site %s is set aside for this run: %s.", name, exclusion)
        tasks[name] = pb.Task(set_aside=pb.Task.SetAside(reason=str(exclusion)))
    await dispatcher.collect(tasks, lambda *_: True)


def report_guards(status: ServerStatus, progress: RunProgress) -> None:
    """Copy the run's exclusions to `status`, and state which guards the run cannot apply."""
    plan, warning = progress.plan, ""
    site_count = len({*progress.available_sites, *progress.last_accepted, *progress.exclusions})
    if site_count < MIN_GUARDED_SITES:
        warning = (
            f"With fewer than {MIN_GUARDED_SITES} sites there is no majority, so no site's labels, "
            "updates or weight are checked."
        )
    elif not plan.filters_updates:
        hidden = "local parameters" if plan.local_parameters else "data"
        warning = f"This run hides each site's {hidden}, so its labels and updates are not checked."
    status.set_exclusions(progress.exclusions, warning if plan.aggregation.guards else "")
