"""The training step of every engine, on a network whose weights are views of two flat vectors."""

import torch
from torch import Tensor, nn

from fedids_common.tensors import TensorLayout
from fedids_common.training.criterion import Criterion
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.training_task import StepInputs, StepState


class TrainingStep:
    def __init__(
        self, network: nn.Module, spec: ModelSpec, optimiser: Optimiser, state: StepState[Tensor]
    ) -> None:
        self.network, self.optimiser, self.state = network, optimiser, state
        views = make_views(spec.parameters, state.parameters)
        network.load_state_dict(views | make_views(spec.buffers, state.buffers), assign=True)
        self.leaves: list[Tensor] = list(network.parameters())
        self.criterion = Criterion(optimiser.loss, spec.architecture, state.parameters.device)

    def compute_loss(self, logit_shift: Tensor, x: Tensor, y: Tensor, masks: Tensor) -> Tensor:
        return self.criterion(self.network(x, masks), logit_shift, x, y)

    def compute_gradient(
        self, inputs: StepInputs[Tensor], x: Tensor, y: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the batch's loss, and its flat gradient plus the strategy's correction."""
        parameters = self.state.parameters
        with torch.enable_grad():
            loss = self.compute_loss(inputs.logit_shift, x, y, masks)
            parts = torch.autograd.grad(loss, self.leaves, torch.ones_like(loss))
        gradient = torch.cat([part.flatten(parameters.dim() - 1) for part in parts], -1)
        return loss.detach(), gradient + inputs.offset.addcmul(inputs.pull, parameters)

    def __call__(self, inputs: StepInputs[Tensor], x: Tensor, y: Tensor, masks: Tensor) -> None:
        loss, gradient = self.compute_gradient(inputs, x, y, masks)
        self.state.steps.add_(1)
        self.state.total_loss.add_(loss)
        self.optimiser.update(self.state, gradient, inputs.learning_rate)


class TorchOptimiserStep:
    """A step that passes the gradient of `step` to a torch.optim optimiser, for one round."""

    def __init__(self, step: TrainingStep, learning_rate: float) -> None:
        self.step = step
        self.optimiser = step.optimiser.build_torch_optimiser(step.leaves, learning_rate)

    def __call__(self, inputs: StepInputs[Tensor], x: Tensor, y: Tensor, masks: Tensor) -> None:
        leaves = self.step.leaves

        def assign_gradients() -> float:
            loss, gradient = self.step.compute_gradient(inputs, x, y, masks)
            for leaf, part in zip(leaves, gradient.split([p.numel() for p in leaves]), strict=True):
                leaf.grad = part.view_as(leaf)
            return float(loss)

        self.step.state.total_loss.add_(self.optimiser.step(assign_gradients))
        self.step.state.steps.add_(1)


def make_views(layout: TensorLayout, vector: Tensor) -> dict[str, Tensor]:
    # With detach() in place of .data, all the views would share one autograd version counter.
    spans, stack = layout.spans.items(), vector.shape[:-1]
    return {name: vector[..., span].view(stack + shape).data for name, (span, shape) in spans}
