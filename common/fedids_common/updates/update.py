"""A site's update, and the norm bounds that the site applies and the server checks."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedids_common.plan import Plan
from fedids_common.tensors import Array, Tensors, compute_l2_norm


@dataclass(frozen=True)
class Update:
    parameters: Array
    rows: int  # n_k
    extra: Tensors = field(default_factory=dict)  # the vectors named in `Strategy.exchanges`
    buffers: Array = field(default_factory=lambda: np.empty(0, np.float32))


@dataclass(frozen=True)
class RoundContext:
    """A round's starting point, which the site and the server each derive from the task."""

    plan: Plan
    round_number: int
    parameters: Array

    @property
    def max_norm(self) -> float:
        # Honest deltas shrink with the learning rate, so a fixed bound would favour an attacker.
        return self.plan.aggregation.update_limit * self.plan.get_decay_factor(self.round_number)

    def is_clipped(self, update: Update) -> bool:
        return compute_l2_norm(update.parameters - self.parameters) > 0.99 * self.max_norm

    def is_within_bounds(self, update: Update) -> bool:
        delta_norm = compute_l2_norm(update.parameters - self.parameters.astype(float))
        extra_norms = map(compute_l2_norm, update.extra.values())
        max_extra_norm = self.plan.aggregation.update_limit
        return delta_norm <= self.max_norm and all(norm <= max_extra_norm for norm in extra_norms)


def clip_by_norm(vector: Array, max_norm: float, center: Array | float = 0.0) -> Array:
    """Clip the L2 distance between `vector` and `center` to `0.999 * max_norm`.

    The margin keeps float32 rounding from failing the server's norm check.
    """
    distance, limit = compute_l2_norm(vector - center), 0.999 * max_norm
    return center + (vector - center) * (limit / distance) if distance > limit else vector


def clip_update(update: Update, context: RoundContext) -> Update:
    parameters = clip_by_norm(update.parameters, context.max_norm, context.parameters)
    return replace(update, parameters=parameters)
