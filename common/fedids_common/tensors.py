"""Named tensors, their layout as one flat vector, and the error for invalid ones in a message."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
TensorGroups = dict[str, Tensors]

RejectionReason = Literal[
    "malformed", "shape", "non_finite", "rows", "norm", "implausible", "stale", "harmful"
]


class InvalidMessageError(Exception):
    """A message from the peer failed validation and must not be used."""

    def __init__(self, reason: RejectionReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Weights(NamedTuple):
    """A float32 state_dict, as two flat vectors."""

    parameters: Array
    buffers: Array  # no optimiser updates these


class TensorLayout:
    """The slice and shape of each named tensor in one flat float32 vector."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.spans: dict[str, tuple[slice, tuple[int, ...]]] = {}
        self.size = 0
        for name, shape in shapes.items():
            self.spans[name] = slice(self.size, self.size + math.prod(shape)), shape
            self.size += math.prod(shape)

    def flatten(self, tensors: Tensors) -> Array:
        parts = [tensors[name].ravel() for name in self.spans]
        return np.concatenate([np.empty(0), *parts], dtype=np.float32)

    def unflatten(self, vector: Array) -> Tensors:
        return {name: vector[span].reshape(shape) for name, (span, shape) in self.spans.items()}


def compute_l2_norm(vector: Array) -> float:
    # np.linalg.norm uses BLAS, whose sums depend on the thread count.
    return math.sqrt(np.square(vector, dtype=np.float64).sum())


def compute_softmax(logits: Array) -> Array:
    exponentials = np.exp(logits.T - logits.max(1), dtype=np.float64, order="C")
    return np.asarray((exponentials / exponentials.sum(0)).T)
