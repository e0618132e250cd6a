"""The postprocessor chain, through which every task result leaves a site."""

import logging
from dataclasses import dataclass, field

import numpy as np

from fedids_common.masking.encoding import encode_reply
from fedids_common.plan import Plan
from fedids_common.tensors import Array, TensorGroups
from fedids_common.updates.compression import compress_delta
from fedids_common.updates.update import RoundContext, Update, clip_update
from fedids_common.wire.tensors import compress_tensors
from fedids_proto.v1 import federation_pb2 as pb

log = logging.getLogger(__name__)


@dataclass
class PendingUpdate:
    update: Update
    context: RoundContext
    state: TensorGroups  # what the site stores for its next round
    compressed_delta: TensorGroups | None = None  # sent instead of `update.parameters`


@dataclass
class Payload:
    reply: pb.Reply  # sent as it is
    vector: Array = field(default_factory=lambda: np.empty(0))  # sent by secure aggregation


class Postprocessor:
    """One stage of the chain. Both hooks modify their first argument in place."""

    def process_update(self, pending: PendingUpdate) -> None:
        """Process the update of a training task, before it is serialized."""

    def process_payload(self, payload: Payload, task: pb.Task, plan: Plan) -> None:
        """Process the serialized result of any task."""


class Clipping(Postprocessor):
    def process_update(self, pending: PendingUpdate) -> None:
        pending.update = clip_update(pending.update, pending.context)


class Compression(Postprocessor):
    def process_update(self, pending: PendingUpdate) -> None:
        residual = pending.state.get("unsent", {}).get("move", 0)
        delta = compress_delta(pending.update.parameters, pending.context, residual)
        pending.compressed_delta, pending.state["unsent"] = delta.groups, {"move": delta.residual}

    def process_payload(self, payload: Payload, task: pb.Task, plan: Plan) -> None:
        compress_tensors(payload.reply.groups)


class Masking(Postprocessor):
    """The stage that replaces the reply with the integer vector that secure aggregation masks."""

    def process_update(self, pending: PendingUpdate) -> None:
        """Log the limits that bind, which the server cannot see in a masked sum."""
        context, row_count = pending.context, pending.update.rows
        if context.is_clipped(pending.update):
            log.info("Round %d: update_limit has clipped the update.", context.round_number)
        if (weight := context.plan.get_update_weight(row_count)) < row_count:
            log.info(
                "Round %d: %d rows have the weight %d.", context.round_number, row_count, weight
            )

    def process_payload(self, payload: Payload, task: pb.Task, plan: Plan) -> None:
        payload.vector, payload.reply = encode_reply(task, plan, payload.reply), pb.Reply()


def build_postprocessors(plan: Plan, *, masked: bool) -> list[Postprocessor]:
    stages = {Clipping: True, Compression: plan.compresses, Masking: masked}
    return [stage() for stage, is_enabled in stages.items() if is_enabled]
