"""The networks and training loop in plain PyTorch, for the Flower and FLARE benchmarks."""

from itertools import chain, pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEDERATIONS = {"exp1": (5, 5, 50), "exp2": (20, 2, 100)}  # clients, per round, rounds
EPOCHS = 5


class ResidualBlock(nn.Module):
    def __init__(self, input_width, width):
        super().__init__()
        layers = nn.Linear(input_width, width), nn.BatchNorm1d(width), nn.ReLU()
        self.inner = nn.Sequential(*layers, nn.Linear(width, width), nn.BatchNorm1d(width))
        self.skip = nn.Identity() if input_width == width else nn.Linear(input_width, width)

    def forward(self, x):
        return torch.relu(self.inner(x) + self.skip(x))


def build_network(preset, input_width=11, class_count=2):
    if preset == "exp1":
        layers = [
            layer
            for a, b in pairwise((input_width, 64, 32))
            for layer in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU(), nn.Dropout(0.3))
        ]
        return nn.Sequential(*layers, nn.Linear(32, class_count))
    widths = (input_width, 128, 128, 64, 64, 32, 32, 16, 16)
    return nn.Sequential(
        *(ResidualBlock(*pair) for pair in pairwise(widths)), nn.Linear(16, class_count)
    )


def build_layernorm_mlp(*widths):
    hidden = [(nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU()) for a, b in pairwise(widths[:-1])]
    return nn.Sequential(*chain(*hidden), nn.Linear(*widths[-2:]))


def build_optimiser(preset, model):
    if preset == "exp1":
        return torch.optim.Adam(model.parameters(), lr=0.001)
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def fit_model(model, optimiser, x, y, epochs, criterion=nn.functional.cross_entropy):
    data = TensorDataset(torch.as_tensor(x), torch.as_tensor(y))
    loader = DataLoader(
        data, batch_size=64, shuffle=True, drop_last=len(y) > 64 and len(y) % 64 < 8
    )
    model.train()
    for _ in range(epochs):
        for features, labels in loader:
            optimiser.zero_grad()
            criterion(model(features), labels).backward()
            optimiser.step()


def compute_accuracy(model, x, y):
    with torch.no_grad():
        return float((model.eval()(torch.as_tensor(x)).argmax(1).numpy() == y).mean())
