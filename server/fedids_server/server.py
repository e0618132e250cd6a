"""The server process, which opens its state directory, listens and executes runs in sequence."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_base.files import lock_output_directory, lock_state_directory, write_atomically
from fedids_common.plan import Plan
from fedids_common.planning.validation import validate_secure_plan
from fedids_common.training.optimiser import Optimiser
from fedids_common.wire.channels import normalize_tls_name, split_address
from fedids_common.wire.exporter import serve_metrics
from fedids_detection.metrics import UpkeepCollector
from fedids_detection.notifications.endpoints import create_endpoints
from fedids_detection.notifications.notifier import deliver_notifications
from fedids_server.checkpoint import Checkpoint, CheckpointStore
from fedids_server.dispatch import TaskDispatcher
from fedids_server.fleet.metrics import FleetCollector
from fedids_server.fleet.service import FleetService
from fedids_server.fleet.summary import store_summaries
from fedids_server.guards.exclusion import report_guards
from fedids_server.masking.journal import SumJournal
from fedids_server.membership.authority import CertificateAuthority
from fedids_server.membership.client_manager import ClientManager
from fedids_server.membership.members import MemberStore, SiteRevokedError
from fedids_server.membership.quorum import QuorumGate
from fedids_server.membership.rotation import AuthorityRotation
from fedids_server.metrics import ServerCollector
from fedids_server.options import ServerOptions
from fedids_server.publishing.publisher import ModelPublisher
from fedids_server.rpc.endpoint import create_grpc_server
from fedids_server.run.run import RunOutput, TrainingRun
from fedids_server.sharing.intel_service import IntelService
from fedids_server.status import RoundRecord, ServerStatus
from fedids_server.upkeep import run_upkeep

log = logging.getLogger(__name__)
VERDICT_DELAY_SECONDS = 5
RETRY_SECONDS = 300  # after a run that could not start, if no site arrives meanwhile


class Server:
    def __init__(
        self, directory: Path, plan: Plan, options: ServerOptions, members: MemberStore
    ) -> None:
        self.plan, self.options, self.members, self.address = plan, options, members, ""
        status = ServerStatus(deadline=options.deadline, rounds=plan.rounds)
        self.status, status.synthetic = status, options.synthetic
        self.clients = clients = ClientManager(status, options.grace)
        self.dispatcher = TaskDispatcher(
            clients, 1, options.deadline, options.retry_forever, status, clients.changes
        )
        self.quorum_gate = QuorumGate(options, members, self.clients, self.dispatcher)
        self.rotation = AuthorityRotation(directory, members, self.clients)
        self._journal = SumJournal(directory / "sums")
        if options.new_run:
            self._journal.release_run_id()
        self.checkpoints = CheckpointStore(directory)
        self._retrain_requested = asyncio.Event()
        self._retrain_timer: asyncio.TimerHandle | None = None
        self._cooldown_until = 0.0
        self._checkpoint = None if options.new_run else self._load_checkpoint()
        for name in members.list_names():
            self.status.get_site(name)
        if self._checkpoint:
            report_guards(self.status, self._checkpoint.progress)
        self.intel = IntelService(directory, options, self.clients, self.status)
        self.publisher = ModelPublisher(directory, options, self.clients, self.dispatcher)
        self.fleet = FleetService(directory, self.status)

    async def serve(
        self, test: pl.DataFrame | None, on_round: Callable[[RoundRecord], None]
    ) -> RunOutput | None:
        """Execute runs until cancelled or, with `options.once`, until a run has finished."""
        output = None
        while True:
            if self._checkpoint and (finished_at := self._checkpoint.progress.finished_at):
                self.status.set_phase("idle")
                if self.options.once:
                    await self.publisher.delivery.finish()
                    self.clients.shutdown()
                    return output
                await self._wait_for_retrain(finished_at)
                self._checkpoint = None
            try:
                output = await self._execute_run(test, on_round)
                # No member can then keep the others training for over a quarter of the time.
                cooldown = 3 * output.metrics["seconds"] if output else 0
                self._cooldown_until = time.monotonic() + cooldown
            except FedidsError as error:
                if self.options.once:
                    raise
                # The cause may be the sites' data, which can change without a restart.
                self.status.set_phase("waiting")
                self.dispatcher.report_waiting(f"other data: {str(error).rstrip('.')}")
                await self._wait_for_new_site()

    def on_connect(self, name: str) -> None:
        self.quorum_gate.update_quorum()
        self.rotation.retire_if_complete()
        self.publisher.delivery.start(name)

    def revoke(self, name: str) -> None:
        self.members.revoke(name)
        self.clients.evict(name, str(SiteRevokedError(name)))
        self.status.sites.pop(name, None)
        self.intel.remove_site(name)
        self.fleet.remove_site(name)
        self.quorum_gate.update_quorum()
        self.rotation.retire_if_complete()

    def retrain(self) -> None:
        if self.status.phase not in ("idle", "waiting"):
            raise FedidsError("A run is in progress", "try again when `fedids status` shows idle.")
        self._retrain_requested.set()
        self.clients.changes.notify()

    def on_relabelled(self, name: str) -> None:
        """Schedule a run, after a delay in which an analyst can add further verdicts."""
        if self.plan.privacy.epsilon or self._retrain_timer:  # a private run ignores verdicts
            return
        log.info("%s has new verdicts, so a new run will follow.", name)
        self._schedule_retrain(VERDICT_DELAY_SECONDS)

    def _schedule_retrain(self, delay: float) -> None:
        self._retrain_timer = asyncio.get_running_loop().call_later(delay, self._try_retrain)

    def _try_retrain(self) -> None:
        if self.status.phase in ("idle", "waiting") and time.monotonic() >= self._cooldown_until:
            self._retrain_timer = None
            self.retrain()
        else:
            self._schedule_retrain(1)

    def _load_checkpoint(self) -> Checkpoint | None:
        if not (stored := self.checkpoints.load()):
            return None
        progress = stored.progress
        if changed := progress.list_changed_settings(self.plan):
            if progress.finished_at:
                log.info("The settings have changed (%s), so a new run begins.", ", ".join(changed))
                return None
            raise FedidsError(
                f"The stored, unfinished run has other settings ({', '.join(changed)})",
                "restore them to resume it, or pass --new-run to discard it.",
            )
        self.status.run, self.status.round = progress.run, progress.round
        if not progress.finished_at:
            round_count = progress.plan.rounds_to_train
            log.info("Resuming after round %d of %d.", progress.round, round_count)
        self.clients.reserve_sessions({*self.members.list_names()} & {*progress.available_sites})
        return stored

    async def _execute_run(
        self, test: pl.DataFrame | None, on_round: Callable[[RoundRecord], None]
    ) -> RunOutput | None:
        if self._checkpoint:
            run = TrainingRun(self.dispatcher, self._checkpoint, test, self._journal)
        else:
            self.status.set_phase("waiting")
            self._retrain_requested.clear()
            # Once a model exists, a missing site must not block every later run.
            await self.quorum_gate.wait(is_first_run=not self.status.model)
            run = await TrainingRun.start(self.dispatcher, self.plan, test, self._journal)
            self.checkpoints.clear()
            self._save_checkpoint(run.state)

        def save_round(checkpoint: Checkpoint, record: RoundRecord) -> None:
            self._save_checkpoint(checkpoint, record)
            on_round(record)

        await run.train(save_round, self.options.evaluate_every)
        output = await self.publisher.publish_run(run, self.checkpoints.read_history())
        finished = run.state.progress.model_copy(update={"finished_at": time.time()})
        self._save_checkpoint(replace(run.state, progress=finished))
        return output

    async def _wait_for_retrain(self, finished_at: float) -> None:
        interval = self.options.retrain_every
        with suppress(TimeoutError):
            timeout = max(0, finished_at + interval - time.time()) if interval else None
            await asyncio.wait_for(self._retrain_requested.wait(), timeout)

    async def _wait_for_new_site(self) -> None:
        clients, last_arrival = self.clients, self.clients.last_arrival
        self._retrain_requested.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                while clients.last_arrival == last_arrival and not self._retrain_requested.is_set():
                    await clients.changes.wait()

    def _save_checkpoint(self, checkpoint: Checkpoint, record: RoundRecord | None = None) -> None:
        started_at = time.perf_counter()
        self.checkpoints.save(checkpoint, record)
        self._checkpoint = checkpoint
        self.status.checkpoint_at = time.time()
        self.status.save_seconds = time.perf_counter() - started_at


@asynccontextmanager
async def open_server(directory: Path, plan: Plan, options: ServerOptions) -> AsyncIterator[Server]:
    """Lock the state `directory` and listen on one port with mutual TLS."""
    Optimiser.from_plan(plan).validate(plan.local.keep_optimiser)
    validate_secure_plan(plan, options.clients)
    tls_names = [normalize_tls_name(split_address(options.proxy)[0])] if options.proxy else []
    endpoints = create_endpoints(options.notify)
    with lock_state_directory(directory), lock_output_directory(options.out or directory):
        is_initialized = (directory / "operator.json").exists()
        for path in (directory / "authority.json", directory / "members.sqlite"):
            # Creating a new file would lock out every member.
            if is_initialized and not (path.exists() and path.stat().st_size):
                raise FedidsError(f"{path} is missing or empty; restore it from a copy.")
        authority = CertificateAuthority(directory / "authority.json")
        members = MemberStore(directory / "members.sqlite", authority, options.certificate_lifetime)
        with closing(members), ExitStack() as stack:
            server = Server(directory, plan, options, members)
            stack.callback(server.fleet.close)
            stack.enter_context(deliver_notifications(directory, endpoints, None))
            rpc, server.address = create_grpc_server(options.listen, tls_names, server)
            server.rotation.write_operator_credentials()
            if options.proxy or (directory / "proxy").exists():
                write_atomically(directory / "proxy", options.proxy or "")
            write_atomically(directory / "address", server.address)
            existing_tasks = asyncio.all_tasks()
            await rpc.start()
            registry, collector = server.publisher.registry, ServerCollector(server.status)
            summaries = store_summaries(server.fleet, server.status, registry, server.intel)
            services = [server.intel.run(), server.fleet.deliver_verdicts(), summaries]
            services += [
                server.intel.reload_lists(),
                run_upkeep(server.fleet, server.status, options),
            ]
            service_tasks = list(map(asyncio.create_task, services))
            try:
                upkeep = UpkeepCollector(directory, options.list_paths)
                with serve_metrics(options.metrics, collector, FleetCollector(directory), upkeep):
                    yield server
                    if options.metrics and options.once:
                        await collector.wait_for_scrape()
            finally:
                server.publisher.delivery.stop()
                for task in service_tasks:
                    task.cancel()
                await rpc.stop(1 if server.clients.is_shut_down else None)  # sends final statuses
                # gRPC prints a traceback for each call that is still ending when the loop closes.
                if calls := asyncio.all_tasks() - existing_tasks:
                    await asyncio.wait(calls, timeout=2)
