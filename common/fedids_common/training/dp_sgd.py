"""DP-SGD (Abadi et al., 2016): Poisson sampling, per-row gradient clipping and Gaussian noise."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from fedids_common.training.noise import NoiseConfig, sample_secure_normal, sample_secure_uniform
from fedids_common.training.step import TrainingStep
from fedids_common.training.training_task import StepInputs

MAX_GRADIENT_NORM = 1.0


def iter_poisson_batches(x: Tensor, y: Tensor, noise: NoiseConfig) -> Iterator[tuple[Tensor, ...]]:
    for _ in range(noise.steps):
        sampled = torch.from_numpy(sample_secure_uniform(len(y)) < noise.sample_rate).to(y.device)
        yield x[sampled], y[sampled], x.new_zeros(0)


class DpSgdStep(TrainingStep):
    def __init__(self, step: TrainingStep, noise: NoiseConfig, batch_size: int) -> None:
        self.network, self.optimiser, self.state = step.network, step.optimiser, step.state
        self.criterion, self._noise, self._batch_size = step.criterion, noise, batch_size

    def compute_gradient(
        self, inputs: StepInputs[Tensor], x: Tensor, y: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a loss of zero, since the true loss would leak data, and the noisy gradient."""
        parameters = self.state.parameters
        noise = sample_secure_normal(len(parameters)) * self._noise.multiplier * MAX_GRADIENT_NORM
        total = torch.from_numpy(noise).to(parameters)
        if len(y):
            total += self._sum_clipped_gradients(inputs.logit_shift, x, y)
        correction = inputs.offset.addcmul(inputs.pull, parameters)
        return parameters.new_zeros(()), total / self._batch_size + correction

    def _sum_clipped_gradients(self, logit_shift: Tensor, x: Tensor, y: Tensor) -> Tensor:
        def compute_row_loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            logits = functional_call(self.network, weights, (row[None],))
            return self.criterion(logits, logit_shift, row[None], label[None])

        weights = {name: tensor.detach() for name, tensor in self.network.named_parameters()}
        gradients = vmap(grad(compute_row_loss), (None, 0, 0))(weights, x, y).values()
        # Weights crafted to overflow on one row would otherwise reveal that the row is present.
        rows = torch.cat([gradient.flatten(1) for gradient in gradients], 1).nan_to_num_(0, 0, 0)
        total: Tensor = (MAX_GRADIENT_NORM / rows.norm(dim=1).clamp(min=MAX_GRADIENT_NORM)) @ rows
        return total
