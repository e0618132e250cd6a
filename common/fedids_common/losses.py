"""The losses that a plan can name, and its class weights. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from fedids_base.errors import FedidsError
from fedids_common.plan import Plan
from fedids_common.plugins import PluginRegistry, SettingValue, select_settings
from fedids_flows.conversion.labels import normalize_label
from fedids_flows.schema import BENIGN, MALICIOUS


def compute_cross_entropies(logits: Any, targets: Any) -> Any:
    return -logits.log_softmax(1).gather(1, targets[:, None])[:, 0]


def compute_focal_losses(logits: Any, targets: Any, *, gamma: float = 2.0) -> Any:
    """Scale each row's cross-entropy by its error to the power `gamma` (Lin et al., 2017)."""
    entropies = compute_cross_entropies(logits, targets)
    # For a `gamma` below 1, the power's gradient is infinite at 0.
    return (1 - (-entropies).exp()).clamp(min=1e-12) ** gamma * entropies


def compute_squared_errors(reconstruction: Any, x: Any) -> Any:
    return ((reconstruction - x) ** 2).mean(1)


LOSSES = PluginRegistry[Callable[..., Any]](
    "loss",
    "fedids.losses",
    {
        "cross-entropy": compute_cross_entropies,
        "focal": compute_focal_losses,
        "mse": compute_squared_errors,
    },
    lambda plugin: plugin if callable(plugin) else None,
)


@dataclass(frozen=True)
class Loss:
    """A hashable description of the loss that a site minimises."""

    name: str = "cross-entropy"
    settings: tuple[tuple[str, SettingValue], ...] = ()
    class_weights: tuple[float, ...] = ()  # by class index; empty for equal weights

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        settings = select_settings(LOSSES[plan.local.loss], plan.own)
        return cls(plan.local.loss, tuple(settings.items()), resolve_class_weights(plan))

    @property
    def is_default(self) -> bool:
        return self == Loss()

    @property
    def is_plugin(self) -> bool:
        return self.name not in LOSSES.built_in


def resolve_class_weights(plan: Plan) -> tuple[float, ...]:
    """Return the weight of each class of `plan`. `balanced` uses the whole federation's counts."""
    requested, classes = plan.local.class_weight, plan.found.classes
    if not requested or not classes:
        return ()
    if isinstance(requested, str):
        return tuple(1 / (len(classes) * share) for share in plan.found.prior)
    indices, weights = dict[str, int](), [1.0] * len(classes)
    for index, name in enumerate(classes):
        number = {BENIGN: "0", MALICIOUS: "1"}.get(name, name.removeprefix("class-"))
        indices |= {normalize_label(name): index, normalize_label(number): index}
    for name, weight in requested.items():
        if normalize_label(name) not in indices:
            cause = f"class_weight has the class {name!r}, which the training data lacks"
            raise FedidsError(cause, f"choose from {', '.join(classes)}.")
        weights[indices[normalize_label(name)]] = weight
    return tuple(weights)
