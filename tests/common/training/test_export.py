from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fedids
from fedids_common.model.inference import OnnxGraph
from fedids_common.training.architecture import Architecture
from fedids_common.training.export import export_onnx
from fedids_common.training.networks import build_network
from fedids_common.training.trainer import Trainer
from fedids_detection.rules.scores import FlowScorer
from fedids_flows.datasets.synthetic import generate_flows
from support.training_tasks import (
    SGD,
    FunctionModule,
    build_gru_network,
    fit_from_initial_weights,
    make_training_task,
)


def build_sequence_network(*layers):
    return nn.Sequential(nn.Unflatten(1, (2, 6)), *layers, nn.Flatten())


def compute_torch_logits(architecture, groups, x):
    network, tensors = build_network(architecture).eval(), groups["parameters"] | groups["buffers"]
    network.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    return network(torch.tensor(x)).detach()


ACTIVATIONS = "GELU Tanh Sigmoid SiLU ELU SELU Mish LeakyReLU Softplus ReLU Dropout Identity"
NETWORKS = {
    **{name: getattr(nn, name) for name in ACTIVATIONS.split()},
    "tanh gelu": lambda: nn.GELU("tanh"),
    "no bias": lambda: nn.Sequential(
        nn.Linear(12, 5, bias=False), nn.LayerNorm(5, elementwise_affine=False), nn.LogSoftmax(1)
    ),
    "conv": lambda: build_sequence_network(
        nn.Conv1d(2, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.MaxPool1d(2)
    ),
    "same padding": lambda: build_sequence_network(
        nn.Conv1d(2, 4, 3, padding="same", groups=2), nn.AvgPool1d(2)
    ),
    "adaptive pooling": lambda: build_sequence_network(
        nn.Linear(6, 4), nn.AdaptiveMaxPool1d(2), nn.AdaptiveAvgPool1d(1)
    ),
    "gru": lambda: build_gru_network(12, 3),
    "deep gru": lambda: FunctionModule(
        lambda x, gru: gru(x.unsqueeze(-1))[1][-1],
        nn.GRU(1, 5, 2, batch_first=True, bidirectional=True),
    ),
    "lstm": lambda: FunctionModule(
        lambda x, lstm: lstm(x[..., None].transpose(0, 1))[1][1].squeeze(0), nn.LSTM(1, 5)
    ),
    "arithmetic": lambda: FunctionModule(
        lambda x: torch.cat([1 - x[:, :3] / 2, 2 * x**2 + 1, -x], -1)
    ),
    "gate": lambda: FunctionModule(lambda x: (lambda a, b: a * b.sigmoid())(*x.chunk(2, 1))),
    "attention": lambda: FunctionModule(
        lambda x: (lambda t: (t @ t.permute(0, 2, 1)).softmax(-1) @ t)(x.view(-1, 4, 3)).mean(1)
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_exported_layer_matches_torch_for_any_row_count(name):
    torch.manual_seed(0)
    network = NETWORKS[name]().eval()
    weights = {key: tensor.numpy() for key, tensor in network.state_dict().items()}
    graph, x = OnnxGraph(export_onnx(network, 12), weights), torch.randn(2050, 12)
    expected = network(x).detach()
    for row_count in (0, 1, 3, 2050):
        actual = graph.compute_logits(x[:row_count].numpy())
        np.testing.assert_allclose(actual, expected[:row_count], atol=1e-4)


@pytest.mark.parametrize("kind", ["mlp", "mlp-layernorm", "residual"])
def test_export_matches_torch_while_other_threads_train(kind):
    def train_and_check_export(width):
        architecture = Architecture(kind, 11, (width, 8), 3, 0.1)
        trainer, task = Trainer(architecture, SGD), make_training_task(150, 3)
        weights = fit_from_initial_weights(trainer, task).weights
        groups = trainer.model_spec.to_model_file_groups(weights)
        graph = OnnxGraph(
            groups["graph"]["onnx"].tobytes(), groups["parameters"] | groups["buffers"]
        )
        actual, expected = (
            graph.compute_logits(task.x),
            compute_torch_logits(architecture, groups, task.x),
        )
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert np.array_equal(trainer.model_spec.compute_logits(weights, task.x), actual)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(train_and_check_export, range(8, 16)))


@pytest.mark.parametrize("preset", ["default", "exp1", "exp2"])
def test_detection_scores_match_torch_forward_pass(preset):
    flows = generate_flows(3000, seed=1)
    model = fedids.train(flows.head(600), preset=preset, partition="iid", clients=2, rounds=1).model
    architecture = Architecture.from_plan(model.header.plan, model.pipeline.width)
    logits = compute_torch_logits(architecture, model.groups, model.pipeline.transform(flows))
    expected = logits.softmax(1)[:, 1].numpy()
    assert expected.std() > 1e-3
    np.testing.assert_allclose(
        FlowScorer.from_model(model).score(flows)["score"], expected, atol=1e-5
    )


def test_export_error_names_unsupported_layer():
    with pytest.raises(fedids.FedidsError, match="cannot hold the network's hardshrink"):
        export_onnx(nn.Sequential(nn.Linear(3, 2), nn.Hardshrink()), 3)
