"""The built-in networks, for training, compilation and export. Model files store layer names."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fedids_common.losses import compute_squared_errors
from fedids_common.training.architecture import Architecture
from fedids_common.training.custom import CustomNetwork


def build_network(architecture: Architecture) -> nn.Module:
    built_in = ResidualNetwork if architecture.kind == "residual" else MLP
    network = (CustomNetwork if architecture.is_plugin else built_in)(architecture)
    return Autoencoder(network) if architecture.is_autoencoder else network


class Autoencoder(nn.Module):
    """A wrapper that gives the reconstruction in training, and otherwise a binary task's logits.

    The odds of being malicious are the mean squared error over the threshold, so everything that
    scores a classifier scores an autoencoder too. The server sets the threshold after training.
    """

    log_threshold: Tensor

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        self.register_buffer("log_threshold", torch.zeros(1))

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Tensor:
        reconstruction: Tensor = self.layers(x, masks)
        if self.training:
            return reconstruction
        errors = compute_squared_errors(reconstruction, x).unsqueeze(1)
        log_odds = (errors + 1e-12).log() - self.log_threshold
        return torch.cat([log_odds * 0.0, log_odds], 1)


class MLP(nn.Module):
    """A perceptron whose hidden layers each apply Linear, normalisation, ReLU and dropout.

    The dropout masks are an argument, so that they depend on neither the engine nor the device.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        norm = nn.LayerNorm if architecture.kind == "mlp-layernorm" else nn.BatchNorm1d
        self.widths, self.scale = list(architecture.hidden), 1 / (1 - architecture.dropout)
        shapes = pairwise((architecture.input_width, *self.widths))
        self.linears = nn.ModuleList(nn.Linear(*shape) for shape in shapes)
        self.norms = nn.ModuleList(norm(width) for width in self.widths)
        self.output = nn.Linear(self.widths[-1], architecture.output_width)

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Tensor:
        layer_masks = None
        if masks is not None and masks.shape[1]:
            layer_masks = (masks * self.scale).split(self.widths, 1)
        for index, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            x = torch.relu(norm(linear(x)))
            x = x * layer_masks[index] if layer_masks else x
        logits: Tensor = self.output(x)
        return logits


class ResidualBlock(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.first, self.first_norm = nn.Linear(input_width, width), nn.BatchNorm1d(width)
        self.second, self.second_norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.skip = nn.Identity() if input_width == width else nn.Linear(input_width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.relu(self.first_norm(self.first(x)))
        return torch.relu(self.second_norm(self.second(hidden)) + self.skip(x))


class ResidualNetwork(nn.Module):
    """A network with two residual blocks for each hidden width."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths = [architecture.input_width, *(n for n in architecture.hidden for _ in range(2))]
        self.blocks = nn.Sequential(*(ResidualBlock(*shape) for shape in pairwise(widths)))
        self.output = nn.Linear(widths[-1], architecture.output_width)

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Tensor:
        logits: Tensor = self.output(self.blocks(x))
        return logits
