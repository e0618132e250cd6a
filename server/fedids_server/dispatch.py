"""The dispatch of tasks to sites, independent of the transport that carries the messages."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedids_base.errors import FedidsError
from fedids_common.plan import Plan
from fedids_common.tensors import InvalidMessageError, TensorGroups
from fedids_common.wire.tensors import serialize_groups
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.status import ServerStatus

log = logging.getLogger(__name__)
# Maps a site's name and reply to the value to keep, or raises InvalidMessageError.
type ReplyParser[T] = Callable[[str, pb.Reply], T]
# Maps the available sites and the number of failed attempts to a task for each selected site.
type TaskAssigner = Callable[[list[str], int], dict[str, pb.Task]]


class SiteDisconnectedError(Exception):
    """The site disconnected before it replied."""


class SiteTransport(Protocol):
    def list_available(self) -> list[str]:
        """Return the sorted names of the sites that can be sent training tasks."""

    async def send_task(self, name: str, task: pb.Task) -> pb.Reply:
        """Return the reply to `task`, or raise SiteDisconnectedError. There is no timeout."""


class ChangeNotifier:
    """An event that wakes its current waiters and then resets itself."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._event.wait(), timeout)


@dataclass
class TaskDispatcher:
    """A concurrent sender of tasks that keeps only the replies that a parser accepts."""

    transport: SiteTransport
    quorum: int = 1
    timeout: float = 300
    retry_forever: bool = False  # a deployed server does; a local federation raises an error
    status: ServerStatus = field(default_factory=ServerStatus)
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)
    records_flows: bool = True  # whether the replies describe the sites' flows, for `status`

    def drop_declining(self, names: Iterable[str]) -> list[str]:
        """Return `names` without the sites that declined their last survey or training task."""
        sites = self.status.sites
        return [name for name in names if not (name in sites and sites[name].declines)]

    async def collect[T](self, tasks: Mapping[str, pb.Task], parse: ReplyParser[T]) -> dict[str, T]:
        """Send `tasks` once and return the parsed replies, in order of site name."""
        async with asyncio.TaskGroup() as group:
            jobs = {n: group.create_task(self.send(n, tasks[n], parse)) for n in sorted(tasks)}
        return {name: result for name, job in jobs.items() if (result := job.result()) is not None}

    async def collect_quorum[T](self, assign: TaskAssigner, parse: ReplyParser[T]) -> dict[str, T]:
        """Repeat `collect` until the valid replies reach the sampled share of the quorum."""
        attempt = 0
        while True:
            available = await self.wait_for_quorum()
            tasks = assign(available, attempt)
            results = await self.collect(tasks, parse)
            if len(results) >= (required := math.ceil(self.quorum * len(tasks) / len(available))):
                self.status.set_waiting_for("")
                return results
            attempt += 1
            message = f"{len(results)} of {len(tasks)} replies are valid, and {required} must be"
            await self.wait_before_retry(message, tasks.keys() - results.keys(), attempt)

    async def wait_before_retry(self, message: str, failed: Iterable[str], attempt: int) -> None:
        """Report `message` with the problem of the first `failed` site, and back off."""
        sites = self.status.sites
        problems = {name: sites[name].problem if name in sites else "revoked" for name in failed}
        if name := min(filter(problems.get, problems), default=None):
            message += f" ({name}: {problems[name].rstrip('.')})"
        if not self.retry_forever and attempt > 2:
            raise FedidsError(f"Training stopped: {message}.")
        self.report_waiting(f"a retry: {message}")
        await asyncio.sleep(min(0.05 * 2 ** min(attempt, 9), 15) if self.retry_forever else 0)

    async def poll[T](self, task: pb.Task, parse: ReplyParser[T]) -> dict[str, T]:
        """Send `task` to all sites. A decline counts towards the quorum; a disconnect does not."""
        while True:
            names = await self.wait_for_quorum()
            results = await self.collect(dict.fromkeys(names, task), parse)
            still_available = set(names) & set(self.transport.list_available())
            if len(results.keys() | still_available) >= self.quorum:
                self.status.set_waiting_for("")
                return results

    async def wait_for_quorum(self, min_sites: int = 1) -> list[str]:
        while len(names := self.transport.list_available()) < (size := max(self.quorum, min_sites)):
            message = f"{len(names)} of {size} sites are available"
            if not self.retry_forever:
                raise FedidsError(f"Training stopped: only {message}.")
            self.report_waiting(f"a quorum: {message}")
            await self.changes.wait()
        return names

    def report_waiting(self, condition: str) -> None:
        if self.status.set_waiting_for(condition):
            level = logging.INFO if self.retry_forever else logging.DEBUG
            log.log(level, "Waiting for %s.", condition)

    async def send[T](self, name: str, task: pb.Task, parse: ReplyParser[T]) -> T | None:
        """Return the parsed reply of the site `name`, or record its problem and return None."""
        site = self.status.get_site(name)
        task.id = task.id or secrets.randbits(64)
        self.status.bytes_sent += task.ByteSize()
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self.transport.send_task(name, task)
            self.status.bytes_received += reply.ByteSize()
            site.update_last_seen()
            if self.records_flows and (task.HasField("survey") or task.HasField("train")):
                site.declines = bool(reply.declined)
            if not reply.declined:
                result = parse(name, reply)
                if not site.declines:  # receiving a model does not solve a training problem
                    site.problem = ""
                if not self.records_flows:
                    return result
                if task.HasField("survey"):  # no counts if masked, and noisy counts if private
                    site.record_labels(reply.survey.classes)
                if task.HasField("train") and not task.HasField("masking"):
                    site.record_training(reply.rows, reply.loss, reply.seconds)
                return result
            problem = f"declined: {sanitize_site_text(reply.declined)}"
        except TimeoutError:
            problem = f"no reply within {self.timeout:g} s"
        except SiteDisconnectedError:
            problem = "disconnected"
        except InvalidMessageError as error:
            self.status.record_rejection(error.reason)
            problem = f"reply refused because {error}"
        if problem != site.problem:
            log.warning("%s: %s", name, problem)
        site.problem = problem
        return None


def build_task(run_id: str, plan: Plan, groups: TensorGroups, **body: Any) -> pb.Task:
    return pb.Task(run=run_id, plan=plan.model_dump_json(), groups=serialize_groups(groups), **body)


def assign_to_all(task: pb.Task) -> TaskAssigner:
    return lambda available, _: dict.fromkeys(available, task)


def sanitize_site_text(text: str) -> str:
    return "".join(filter(str.isprintable, text[:300]))
