"""Small architectures and synthetic training tasks, for testing the engines."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from fedids_common.training.architecture import Architecture
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.training_task import TrainingTask

MLP = Architecture("mlp", 11, (64, 32), 2, 0.3)
LAYERNORM = Architecture("mlp-layernorm", 11, (16, 8), 2, 0.1)
SMALL_RESIDUAL = Architecture("residual", 11, (16,), 3, 0)
ADAM, SGD = Optimiser("Adam", 0), Optimiser("SGD", 0.9)


class FunctionModule(nn.Module):
    """A module whose forward pass is `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def build_gru_network(input_width, class_count):
    def compute_logits(x, embedding, gru, dropout, output):
        sequence = embedding(x).tanh().view(x.size(0), 4, -1)
        return output(dropout(gru(sequence)[0][:, -1]))

    gru = nn.GRU(4, 8, batch_first=True)
    layers = nn.Linear(input_width, 16), gru, nn.Dropout(0.1), nn.Linear(8, class_count)
    return FunctionModule(compute_logits, *layers)


def make_training_task(row_count, class_count=2, **overrides):
    x = np.random.default_rng(1).normal(size=(row_count, 11)).astype(np.float32)
    y = (x[:, 0] > 0) + (x[:, 1] > 0) * np.int64(class_count - 2)
    return replace(TrainingTask(x, y, 2, 64, 0.01, np.random.default_rng(2)), **overrides)


def make_task_with_corrections(trainer, row_count, **overrides):
    """Use every step input. The offset also stops Adam from amplifying near-zero gradients."""
    spec = trainer.model_spec
    class_count, offset = spec.architecture.class_count, np.full(spec.parameters.size, 0.01)
    inputs = {"logit_shift": np.linspace(-1, 1, class_count), "pull": 0.01, "offset": offset}
    return make_training_task(row_count, class_count, **inputs | overrides)


def fit_from_initial_weights(trainer, task):
    return trainer.fit(trainer.model_spec.get_initial_weights(), task)


def assert_results_close(actual, expected):
    np.testing.assert_allclose(actual.weights.parameters, expected.weights.parameters, atol=1e-4)
    np.testing.assert_allclose(actual.weights.buffers, expected.weights.buffers, atol=1e-4)
    for name, array in expected.optimiser_state.items():
        np.testing.assert_allclose(actual.optimiser_state[name], array, atol=1e-3, strict=True)
    assert (actual.steps, actual.loss) == (expected.steps, pytest.approx(expected.loss, rel=1e-4))
