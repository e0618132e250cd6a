"""The loss of a batch, as the training step computes it from a plan's `Loss`."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedids_base.errors import FedidsError
from fedids_common.losses import LOSSES, Loss
from fedids_common.plugins import format_plugin_name
from fedids_common.training.architecture import Architecture


class Criterion:
    def __init__(self, loss: Loss, architecture: Architecture, device: torch.device) -> None:
        self._loss, self._is_autoencoder = loss, architecture.is_autoencoder
        function: Any = nn.functional.cross_entropy if loss.is_default else LOSSES[loss.name]
        if isinstance(function, type):
            function = function(**dict(loss.settings))
        elif loss.settings:
            function = partial(function, **dict(loss.settings))
        if isinstance(function, nn.Module):  # a copy, because `to` moves the user's module in place
            function = copy.deepcopy(function).to(device)
        self._function = function
        if loss.is_plugin:
            self._validate_plugin(architecture.output_width, device)

    def __call__(self, outputs: Tensor, logit_shift: Tensor, x: Tensor, y: Tensor) -> Tensor:
        arguments = (outputs, x) if self._is_autoencoder else (outputs + logit_shift, y)
        losses: Tensor = self._function(*arguments)
        if weights := self._loss.class_weights:
            # torch divides by the batch's total weight, which cancels at a site with one class.
            # The weights stay scalars, because a compiled step cannot hold a constant tensor.
            losses = losses * sum((y == index) * weight for index, weight in enumerate(weights))
        return losses.mean() if losses.dim() else losses

    def _validate_plugin(self, width: int, device: torch.device) -> None:
        """Call the loss on synthetic rows, so that an error message can quote none of a site's."""
        outputs = torch.linspace(-1, 1, 5 * width, device=device).view(5, width).requires_grad_()
        targets = torch.arange(5, device=device) % width
        prefix = f"The loss {format_plugin_name(self._loss.name)}"
        try:
            losses = self._function(outputs, -outputs.detach() if self._is_autoencoder else targets)
            torch.autograd.grad(losses.sum(), outputs)
        except Exception as error:  # a plug-in can raise anything
            cause = f"{prefix} failed on outputs of shape (5, {width}) with {error!r:.200}"
            raise FedidsError(cause, "return a tensor from (logits, targets).") from error
        if self._loss.class_weights and losses.shape != targets.shape:
            cause = f"{prefix} must give one value for each row to be used with class_weight"
            raise FedidsError(cause, "use reduction='none'.")
        if isinstance(self._function, nn.Module) and list(self._function.parameters()):
            cause = f"{prefix} has parameters, which sites do not train"
            raise FedidsError(cause, "register them as buffers, or move them into the network.")
