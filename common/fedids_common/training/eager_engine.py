"""The eager engine (`--engine plain`), which supports every network, optimiser and device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from fedids_common.tensors import Weights
from fedids_common.training.dp_sgd import DpSgdStep, iter_poisson_batches
from fedids_common.training.model_spec import ModelSpec, seed_torch
from fedids_common.training.networks import build_network
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.step import TorchOptimiserStep, TrainingStep
from fedids_common.training.training_task import (
    StepInputs,
    StepState,
    TrainingResult,
    TrainingTask,
    make_initial_state,
)

# Each of a step's many small operations needs the GIL, so concurrent tasks would be slower.
TRAINING_LOCK = threading.Lock()


class EagerEngine:
    def __init__(self, spec: ModelSpec, optimiser: Optimiser, device: str) -> None:
        self._architecture, self._device = spec.architecture, device
        arrays = make_initial_state(spec.get_initial_weights(), {})
        state = StepState(*(torch.tensor(array, device=device) for array in arrays))
        with seed_torch(0), torch.device("meta"):  # TrainingStep assigns the real tensors
            network = build_network(self._architecture)
        self._step = TrainingStep(network, spec, optimiser, state)

    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult:
        state, step_count = self._step.state, 0
        with TRAINING_LOCK, use_one_thread(), self._seed_plugins(task):
            initial_state = make_initial_state(weights, task.optimiser_state)
            for tensor, array in zip(state, initial_state, strict=True):
                tensor.copy_(torch.tensor(array))
            arrays = task.make_step_inputs(self._architecture.class_count, len(weights.parameters))
            inputs = StepInputs(*(torch.tensor(array, device=self._device) for array in arrays))
            step = self._select_step(task)
            for batch in self._iter_batches(task):
                step(inputs, *batch)
                step_count += 1
            final_state = StepState(*(tensor.cpu().numpy().copy() for tensor in state))
            return TrainingResult.from_state(final_state, step_count)

    def _seed_plugins(self, task: TrainingTask) -> AbstractContextManager[None]:
        if self._architecture.is_plugin:
            return seed_torch(int(task.rng.integers(2**63)), self._device)
        if self._step.optimiser.loss.is_plugin:  # a child generator leaves the batch order as it is
            return seed_torch(int(task.rng.spawn(1)[0].integers(2**63)), self._device)
        return nullcontext()

    def _select_step(self, task: TrainingTask) -> Callable[..., None]:
        if task.noise:
            return DpSgdStep(self._step, task.noise, task.batch_size)
        if not self._step.optimiser.is_flat:
            return TorchOptimiserStep(self._step, task.learning_rate)
        return self._step

    def _iter_batches(self, task: TrainingTask) -> Iterator[tuple[Tensor, ...]]:
        x = task.x.astype("float32", copy=False)
        if task.noise:
            rows, labels = (torch.tensor(array, device=self._device) for array in (x, task.y))
            yield from iter_poisson_batches(rows, labels, task.noise)
            return
        for indices, masks in task.iter_batch_indices(self._architecture):
            # torch.tensor copies into aligned memory, on which the rounding in BLAS depends.
            chunk = torch.tensor(x[indices]), *map(torch.from_numpy, (task.y[indices], masks))
            batches = (tensor.to(self._device).split(task.batch_size) for tensor in chunk)
            yield from zip(*batches, strict=True)


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Limit torch to one thread, which is fastest here and is independent of the core count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
