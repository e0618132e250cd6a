"""A site independent of any transport: it turns each task into a reply."""

import logging
import time
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_client.conversation_handlers import ConversationTaskHandlers
from fedids_client.dataset import FlowSource
from fedids_client.masking.aggregation_client import SecureAggregationClient
from fedids_client.model_acceptance import find_local_regression
from fedids_client.postprocessing import Payload, Postprocessor, build_postprocessors
from fedids_client.privacy.accounting import PrivacyLedger, compute_account_key
from fedids_client.privacy.task_handlers import PrivateTaskHandlers
from fedids_client.run_context import ClientStateStore, RunContext, TaskRequest
from fedids_client.task_handlers import TaskHandlers
from fedids_common.masking.encoding import MASKED_TASK_TYPES
from fedids_common.model.file import Model
from fedids_common.plan import CONVERSATION_PRESET, Plan
from fedids_common.planning.plugin_settings import get_plan_plugins
from fedids_common.tensors import InvalidMessageError
from fedids_common.training.compute import ComputeConfig
from fedids_common.training.optimiser import Optimiser
from fedids_common.wire.tensors import deserialize_groups
from fedids_proto.v1 import federation_pb2 as pb

log = logging.getLogger(__name__)
MAX_PLAN_BYTES = 2**17


@dataclass
class SiteStats:
    """The values of the site's Prometheus metrics."""

    connected: bool = False
    rows: int = 0
    rounds: int = 0
    training_seconds: float = 0
    rows_per_second: float = 0
    loss: float | None = None
    model: int = 0
    epsilon: float | None = None


class Site:
    """A member of a federation. With no `flow_source`, it only receives models."""

    def __init__(
        self,
        name: str,
        flow_source: FlowSource | None,
        state_directory: Path | None = None,
        compute: ComputeConfig | None = None,
        max_rows: int | None = None,
        max_epsilon: float | None = None,
        require_secure: bool = False,
    ) -> None:
        def get_path(stem: str) -> Path | None:
            return state_directory / f"{stem}.fedids" if state_directory else None

        self.name, self.flow_source, self._max_rows = name, flow_source, max_rows
        self.compute = compute or ComputeConfig()
        self.device = self.compute.resolve_device()
        self.model_path = get_path("model")
        # These two hold the flow classifier's run at index 0, and the conversation model's at 1.
        self._state_stores = [ClientStateStore(get_path(n)) for n in ("memory", "conversations")]
        self._runs: dict[int, tuple[str, TaskHandlers]] = {}
        self._ledger = PrivacyLedger(get_path("privacy"), max_epsilon)
        self._require_secure = require_secure
        sources = dict.fromkeys(MASKED_TASK_TYPES, lambda task: self._execute_task(task).vector)
        self.secure_aggregation = SecureAggregationClient(name, get_path("masks"), sources)
        self.extra_postprocessors: list[Postprocessor] = []  # they precede the plan's own
        self.stats = SiteStats(epsilon=self._ledger.spent_epsilon or None)

    @property
    def state(self) -> tuple[Any, ...]:
        """All that a new `Site` on the same flows needs to continue this one's run."""
        return self._state_stores, self._ledger, self.secure_aggregation

    @state.setter
    def state(self, state: tuple[Any, ...]) -> None:
        sources = self.secure_aggregation.sources
        self._state_stores, self._ledger, self.secure_aggregation = state
        self.secure_aggregation.sources = sources

    def handle(self, task: pb.Task) -> pb.Reply:
        try:
            if task.HasField("deliver"):
                reply = self._receive_model(task.deliver)
            elif task.HasField("set_aside"):
                reason = "".join(filter(str.isprintable, task.set_aside.reason[:300]))
                log.warning("The server has set this site aside for this run: %s.", reason)
                reply = pb.Reply()
            elif task.HasField("masking"):
                reply = pb.Reply(masked=self.secure_aggregation.handle_step(task))
            else:
                reply = self._execute_task(task).reply
        except FedidsError as error:
            reply = pb.Reply(declined=str(error))
        except OSError as error:
            log.error("%s cannot write %s: %s.", self.name, error.filename, error.strerror)
            reply = pb.Reply(declined="The site cannot write to its disk.")
        except InvalidMessageError, ValueError, LookupError, ArithmeticError, RuntimeError:
            log.debug("Task %d is invalid.", task.id, exc_info=True)
            reply = pb.Reply(declined="The task is malformed or exceeds the site's limits.")
        reply.task, reply.cuda_failed = task.id, self.device != self.compute.resolve_device()
        return reply

    def personalise_model(self, model: Model) -> Model | None:
        return self._state_stores[0].personalise_model(model, self.name)

    def _should_mask(self, plan: Plan) -> bool:
        return self._require_secure or plan.privacy.secure

    def _execute_task(self, task: pb.Task) -> Payload:
        """Run the handler for `task`, and pass its reply through the postprocessor chain."""
        plan, account_key = _parse_plan(task.run, task.plan[:MAX_PLAN_BYTES])
        if self._should_mask(plan) and not task.HasField("masking"):
            raise FedidsError("The site replies only in masked sums, as in a run with --secure.")
        if not task.WhichOneof("body") or task.HasField("masking") != self._should_mask(plan):
            raise ValueError("the task has no body, or is masked although its plan is not secure")
        handlers, start_time = self._get_handlers(account_key, plan), time.perf_counter()
        reply = handlers.dispatch(TaskRequest(task, plan, deserialize_groups(task.groups)))
        if trainer := handlers.context.trainer:
            self.device = trainer.device
        stats = SiteStats() if plan.preset == CONVERSATION_PRESET else self.stats
        stats.rows, stats.epsilon = handlers.count_rows(), self._ledger.spent_epsilon or None
        if task.HasField("train"):
            stats.rounds, stats.loss = stats.rounds + 1, reply.loss
            stats.training_seconds = time.perf_counter() - start_time
            round_rows = min(reply.rows, plan.round_rows)
            stats.rows_per_second = round_rows * plan.local.epochs / stats.training_seconds
            reply.seconds = stats.training_seconds if handlers.reports_duration else 0
        payload = Payload(reply)
        for postprocessor in handlers.context.postprocessors:
            postprocessor.process_payload(payload, task, plan)
        return payload

    def _get_handlers(self, key: str, plan: Plan) -> TaskHandlers:
        """Return a run's handlers. A changed `plan` counts as a new run, with its own budget."""
        if self.flow_source is None:
            raise FedidsError("The site has no training data.")
        index = int(plan.preset == CONVERSATION_PRESET)
        if index in self._runs and self._runs[index][0] == key:
            return self._runs[index][1]
        get_plan_plugins(plan)  # raises for a missing plug-in, before any data is read
        Optimiser.from_plan(plan).validate(keep_state=False)
        self._runs.pop(index, None)  # frees the previous run's flows before the next are read
        plan = plan.with_overrides(max_rows=min(plan.max_rows, self._max_rows or plan.max_rows))
        chain = self.extra_postprocessors + build_postprocessors(
            plan, masked=self._should_mask(plan)
        )
        state_store = self._state_stores[index]
        run = RunContext(self.name, self.flow_source, plan, self.compute, state_store, chain)
        if epsilon := plan.privacy.epsilon:
            self._runs[index] = key, PrivateTaskHandlers(run, self._ledger, key, epsilon)
        else:
            self._ledger.check_budget(None)
            self._runs[index] = key, (ConversationTaskHandlers if index else TaskHandlers)(run)
        return self._runs[index][1]

    def _receive_model(self, delivery: pb.Task.Deliver) -> pb.Reply:
        model = Model.from_bytes(content := delivery.model_file)
        if own := self.personalise_model(model):
            # The site reports this checksum, so that the server does not send the model again.
            content = own.with_tensors({}, shared_sha256=sha256(content).hexdigest()).to_bytes()
            model = Model.from_bytes(content)
        elif model.header.plan.local_parameters and not model.header.plan.initial_model:
            reason = "the site has not trained its local_parameters"
            log.warning("Rejected model %d: %s.", model.header.number, reason)
            return pb.Reply(kept=reason)
        number, path, source = model.header.number, self.model_path, self.flow_source
        # Under --max-epsilon, even accepting or rejecting would disclose the validation set.
        if path and source and not delivery.insist and self._ledger.max_epsilon is None:
            regression = find_local_regression(path, model, source, self.name, self._max_rows)
            if regression:
                log.warning("Rejected model %d, as clearly worse here: %s.", number, regression)
                is_masked = self._should_mask(model.header.plan)
                return pb.Reply(kept="the site's log has the figures" if is_masked else regression)
        if path:
            write_atomically(path, content)
            log.info("Saved model %d as %s.", number, path)
        self.stats.model = number
        return pb.Reply()


@lru_cache(2)  # every task of a run repeats the plan
def _parse_plan(run_id: str, plan_json: str) -> tuple[Plan, str]:
    """Return the plan in `plan_json`, and the key of its privacy account in the run `run_id`."""
    plan = Plan.model_validate_json(plan_json)
    return plan, compute_account_key(run_id, plan)
