"""The local optimisers: SGD, Adam and AdaBoB on a flat vector, and all others through torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from fedids_base.errors import FedidsError, get_choice
from fedids_common.losses import Loss
from fedids_common.plan import Plan
from fedids_common.plugins import OPTIMISERS, SettingValue, select_settings
from fedids_common.training.training_task import StepState

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Optimiser:
    """A hashable description of a local optimiser and of the objective that it minimises."""

    name: str
    momentum: float
    plugin_settings: tuple[tuple[str, SettingValue], ...] = ()
    loss: Loss = field(default_factory=Loss)
    weight_decay: float = 0

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        name = plan.local.optimiser
        has_settings = plan.own and name in OPTIMISERS
        settings = select_settings(OPTIMISERS[name], plan.own) if has_settings else {}
        loss, weight_decay = Loss.from_plan(plan), plan.local.weight_decay
        return cls(name, plan.local.momentum, tuple(settings.items()), loss, weight_decay)

    @property
    def l2_penalty(self) -> float:
        """The factor of the parameters in the gradient. AdamW decays them directly instead."""
        return 0 if self.name.lower() == "adamw" else self.weight_decay

    @property
    def is_flat(self) -> bool:
        """Whether `update` implements it on the flat vector, which is faster and compilable."""
        return self.name.lower() in ("sgd", "adam", "adabob")

    def update(self, state: StepState[Tensor], gradient: Tensor, rate: Tensor) -> None:
        """Apply `gradient` to `state` in place, with the learning rate `rate`."""
        if self.name.lower() == "sgd":
            direction = state.first_moment.mul_(self.momentum).add_(gradient)
        elif self.name.lower() == "adabob":
            direction, rate = state.first_moment, _update_adabob(state, gradient, rate)
        else:
            state.first_moment.lerp_(gradient, 0.1)
            state.second_moment.lerp_(gradient * gradient, 0.001)
            denominator = (state.second_moment / (1 - 0.999**state.steps)).sqrt_().add_(1e-8)
            direction = state.first_moment / denominator
            rate = rate / (1 - 0.9**state.steps)
        state.parameters.sub_(direction * rate)

    def build_torch_optimiser(self, parameters: list[Tensor], rate: float) -> torch.optim.Optimizer:
        import torch

        members = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
        classes = {
            name: member
            for name, member in members.items()
            if isinstance(member, type) and torch.optim.Optimizer in member.__mro__[1:]
            if name not in ("sparseadam", "muon")  # which need sparse gradients or only matrices
        }
        if self.name.lower() not in classes and self.name in OPTIMISERS:
            optimiser = OPTIMISERS[self.name](parameters, lr=rate, **dict(self.plugin_settings))
        else:
            get_choice("optimiser", self.name.lower(), classes | dict.fromkeys(OPTIMISERS))
            options = {"momentum": self.momentum} if self.name.lower() == "rmsprop" else {}
            if self.weight_decay and not self.l2_penalty:
                options["weight_decay"] = self.weight_decay
            optimiser = classes[self.name.lower()](parameters, lr=rate, **options)
        if not isinstance(optimiser, torch.optim.Optimizer):
            cause = f"The optimiser plug-in returned the type {type(optimiser).__name__}"
            raise FedidsError(cause, "return a torch.optim.Optimizer.")
        return optimiser

    def validate(self, keep_state: bool) -> None:
        if not self.is_flat:
            import torch

            self.build_torch_optimiser([torch.zeros(1, requires_grad=True)], 0.1)
            if keep_state:
                cause = f"Centralised training and keep_optimiser do not support {self.name}"
                raise FedidsError(cause, "use the optimiser SGD, Adam or AdaBoB.")


def _update_adabob(state: StepState[Tensor], gradient: Tensor, rate: Tensor) -> Tensor:
    """Update the moments, and return AdaBelief's rates in AdaBound's bounds (Xiang et al. 2025)."""
    final_rate, progress = 0.1, 0.001 * state.steps
    residual = gradient - state.first_moment.lerp_(gradient, 0.1)
    state.second_moment.lerp_(residual * residual, 0.001)
    rate = rate * (1 - 0.999**state.steps).sqrt() / (1 - 0.9**state.steps)
    rates = rate / (state.second_moment.sqrt() + 1e-8)
    lower, upper = final_rate * progress / (1 + progress), final_rate * (1 + 1 / progress)
    return rates.maximum(lower).minimum(upper)
