"""The buffer of asynchronous rounds (FedBuff; Nguyen et al., 2022), whose tasks outlive a round."""

import asyncio
import itertools
import math
from dataclasses import replace

from fedids_common.updates.update import RoundContext, Update, clip_update
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import ReplyParser, TaskAssigner, TaskDispatcher


class UpdateBuffer[T]:
    """The training tasks whose replies no round has used. A restart sends new ones instead."""

    def __init__(self) -> None:
        self.pending: dict[str, asyncio.Task[T | None]] = {}  # by site
        self._finished: asyncio.Queue[str] = asyncio.Queue()  # site names, in order of arrival

    async def collect(
        self, dispatcher: TaskDispatcher, assign: TaskAssigner, parse: ReplyParser[T], size: float
    ) -> dict[str, T]:
        """Send the tasks of `assign`, and return the first `size` valid replies to any task."""
        for attempt in itertools.count():
            available = await dispatcher.wait_for_quorum()
            for name, task in assign(available, attempt).items():
                job = asyncio.create_task(dispatcher.send(name, task, parse), name=name)
                job.add_done_callback(lambda done: self._finished.put_nowait(done.get_name()))
                self.pending[name] = job
            results, asked = dict[str, T](), set(self.pending)
            required = min(size, math.ceil(dispatcher.quorum * len(asked) / len(available)))
            while self.pending and len(results) < size:
                name = await self._finished.get()
                if (result := self.pending.pop(name).result()) is not None:
                    results[name] = result
            if len(results) >= required:
                break
            message = f"{len(results)} of {len(asked)} replies are valid, and {required} must be"
            await dispatcher.wait_before_retry(message, asked - results.keys(), attempt + 1)
        dispatcher.status.set_waiting_for("")
        return dict(sorted(results.items()))


def rebase_update(update: Update, origin: RoundContext, state: Checkpoint) -> Update:
    """Apply the change that `update` made in `origin` to the model of `state`, discounted."""
    current = state.next_round
    if not (staleness := current.round_number - origin.round_number):
        return update
    weight = 1 / math.sqrt(1 + staleness)
    parameters = current.parameters + weight * (update.parameters - origin.parameters)
    # Buffers are interpolated, since adding an old change could make a variance negative.
    buffers = state.buffers + weight * (update.buffers - state.buffers)
    return clip_update(replace(update, parameters=parameters, buffers=buffers), current)
