"""The training step for a stack of sites, traced into plain operations and optionally fused."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.networks import build_network
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.step import TrainingStep, make_views
from fedids_common.training.training_task import StepInputs, StepState

log = logging.getLogger(__name__)
PADDING = -100  # the label of the rows that pad a short batch, which cross_entropy ignores


class _MaskedBatchNorm(TorchFunctionMode):
    """A mode that excludes padding rows from BatchNorm's statistics."""

    def __init__(self, is_real: Tensor) -> None:
        self._is_real = is_real

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        function = self._normalize if func is nn.functional.batch_norm else func
        return function(*args, **(kwargs or {}))

    def _normalize(
        self, x: Tensor, running_mean: Tensor, running_var: Tensor, **options: Any
    ) -> Tensor:
        count = self._is_real.sum()
        row_weights = (self._is_real / count)[:, None]
        mean = (x * row_weights).sum(0)
        centred = x - mean
        variance = (centred.square() * row_weights).sum(0)
        for running, current in (running_mean, mean), (running_var, variance * count / (count - 1)):
            running.add_((current.detach() - running) * options["momentum"])
        scaled: Tensor = centred * ((variance + options["eps"]).rsqrt() * options["weight"])
        return scaled.add(options["bias"])


class _StackedStep(TrainingStep):
    """A step whose tensors have a leading site dimension. An all-padding batch changes nothing."""

    def __init__(
        self, network: nn.Module, spec: ModelSpec, optimiser: Optimiser, state: StepState[Tensor]
    ) -> None:
        self.network, self.optimiser, self.state = network, optimiser, state
        parameters = make_views(spec.parameters, state.parameters)
        self.leaves = [tensor.requires_grad_() for tensor in parameters.values()]
        self._weights = parameters | make_views(spec.buffers, state.buffers)

    def compute_loss(self, logit_shift: Tensor, x: Tensor, y: Tensor, masks: Tensor) -> Tensor:
        def compute_logits(weights: Any, x: Tensor, is_real: Tensor, masks: Tensor) -> Any:
            with _MaskedBatchNorm(is_real):
                return functional_call(self.network, weights, (x, masks))

        logits = vmap(compute_logits)(self._weights, x, y != PADDING, masks)
        losses: Tensor = vmap(nn.functional.cross_entropy)(logits + logit_shift[:, None], y)
        return losses[:, None]

    def __call__(self, inputs: StepInputs[Tensor], x: Tensor, y: Tensor, masks: Tensor) -> None:
        previous_state = [tensor.clone() for tensor in self.state]
        super().__call__(inputs, x, y, masks)
        for current, previous in zip(self.state, previous_state, strict=True):
            torch.where(y[:, :1] == PADDING, previous, current, out=current)


def trace_step(spec: ModelSpec, optimiser: Optimiser, arguments: Sequence[Tensor]) -> GraphModule:
    """Return the operations of a step on `arguments`: the state, the inputs and a batch."""
    with torch.device("meta"):
        network = build_network(spec.architecture)

    def run_step(*tensors: Tensor) -> tuple[()]:
        *values, x, y, masks = tensors
        count = len(StepState._fields)
        state, inputs = StepState(*values[:count]), StepInputs(*values[count:])
        _StackedStep(network, spec, optimiser, state)(inputs, x, y, masks)
        return ()

    return make_fx(run_step)(*arguments)


def fuse_kernels(graph: GraphModule, arguments: Sequence[Tensor]) -> Callable[..., object]:
    """Compile `graph` into a few kernels. Triton needs a C compiler, which an image lacks."""
    from torch import _inductor  # torch.compile would trace the graph again, and at times fails to

    try:
        with warnings.catch_warnings(action="ignore"):  # advice that users cannot act on
            fused: Callable[..., object] = _inductor.compile(
                graph, list(arguments), {"compile_threads": 1}
            )
            fused(*arguments)
    except Exception as error:  # Inductor and Triton share no narrower class
        log.warning("Training with unfused CUDA kernels, since compiling failed: %.200r.", error)
        return graph
    return fused
