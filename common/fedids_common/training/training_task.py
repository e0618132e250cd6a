"""The inputs, state and result of local training, and the batch order that all engines share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from fedids_common.plan import count_epoch_rows
from fedids_common.tensors import Array, Tensors, Weights
from fedids_common.training.architecture import Architecture
from fedids_common.training.noise import NoiseConfig

MAX_STACKED_SITES = 128  # the most tasks that the CUDA engine trains as one batch
BATCHES_PER_CHUNK = 32
_OPTIMISER_STATE = ("first_moment", "second_moment", "steps")


class StepState[T](NamedTuple):
    """The tensors that a training step updates in place."""

    parameters: T
    buffers: T
    first_moment: T
    second_moment: T
    steps: T
    total_loss: T


class StepInputs[T](NamedTuple):
    """The inputs of a training step that are constant within a round."""

    learning_rate: T
    logit_shift: T
    pull: T  # see strategies.base.Nudge
    offset: T


def make_initial_state(weights: Weights, optimiser_state: Tensors) -> StepState[Array]:
    shapes = weights.parameters.shape, weights.parameters.shape, ()
    values = map(optimiser_state.get, _OPTIMISER_STATE)
    first_moment, second_moment, steps = map(_fill_array, shapes, values, strict=True)
    return StepState(*weights, first_moment, second_moment, steps, _fill_array((), 0))


@dataclass(frozen=True)
class TrainingTask:
    """The data and hyperparameters of one round of training at one site."""

    x: Array
    y: Array
    epochs: int
    batch_size: int
    learning_rate: float
    rng: np.random.Generator
    logit_shift: Array | None = None
    pull: float = 0.0
    offset: Array | None = None
    optimiser_state: Tensors = field(default_factory=dict)
    compiled: bool = False
    noise: NoiseConfig | None = None  # selects DP-SGD

    def make_step_inputs(self, class_count: int, parameter_count: int) -> StepInputs[Array]:
        shapes = (), (class_count,), (), (parameter_count,)
        values = self.learning_rate, self.logit_shift, self.pull, self.offset
        return StepInputs(*map(_fill_array, shapes, values, strict=True))

    def iter_batch_indices(self, architecture: Architecture) -> Iterator[tuple[Array, Array]]:
        """Yield row indices and dropout masks in chunks. Only an epoch's last batch is short."""
        row_count = count_epoch_rows(architecture.kind, len(self.y), self.batch_size)
        chunk_size = self.batch_size * BATCHES_PER_CHUNK
        for _ in range(self.epochs):
            order = self.rng.permutation(len(self.y))[:row_count]
            for start in range(0, row_count, chunk_size):
                indices = order[start : start + chunk_size]
                yield indices, architecture.sample_dropout_masks(self.rng, len(indices))


@dataclass(frozen=True)
class TrainingResult:
    weights: Weights
    steps: int
    loss: float
    optimiser_state: Tensors

    @classmethod
    def from_state(cls, state: StepState[Array], step_count: int) -> Self:
        optimiser_state = {name: getattr(state, name) for name in _OPTIMISER_STATE}
        weights = Weights(state.parameters, state.buffers)
        return cls(weights, step_count, float(state.total_loss) / step_count, optimiser_state)


def _fill_array(shape: tuple[int, ...], values: Array | float | None) -> Array:
    return np.full(shape, 0 if values is None else values, np.float32)
