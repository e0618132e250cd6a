from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedids_common.training.architecture import Architecture
from fedids_common.training.networks import build_network
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer, get_shared_trainer
from support.training_tasks import (
    ADAM,
    LAYERNORM,
    MLP,
    SGD,
    fit_from_initial_weights,
    make_training_task,
)


@pytest.mark.parametrize(
    ("optimiser", "build_reference"),
    [
        (ADAM, lambda parameters: torch.optim.Adam(parameters, 0.01)),
        (SGD, lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9)),
        (Optimiser("rmsprop", 0), lambda parameters: torch.optim.RMSprop(parameters, 0.01)),
    ],
)
def test_training_matches_standard_torch_loop(optimiser, build_reference):
    architecture = Architecture("mlp-layernorm", 11, (16, 8), 2, 0)
    trainer, task = Trainer(architecture, optimiser), make_training_task(150)
    initial = trainer.model_spec.get_initial_weights()
    result = trainer.fit(initial, task)

    network, rng = build_network(architecture), np.random.default_rng(2)
    torch.nn.utils.vector_to_parameters(torch.tensor(initial.parameters), network.parameters())
    reference = build_reference(network.parameters())
    for _ in range(2):
        for indices in np.array_split(rng.permutation(150), [64, 128]):
            reference.zero_grad()
            logits = network(torch.tensor(task.x[indices]))
            torch.nn.functional.cross_entropy(logits, torch.tensor(task.y[indices])).backward()
            reference.step()
    expected = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    assert result.steps == 6
    np.testing.assert_allclose(result.weights.parameters, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("row_count", "step_count"), [(5, 2), (63, 2), (64, 2), (65, 2), (71, 2), (72, 4)]
)
def test_batchnorm_trains_on_any_row_count(row_count, step_count):
    trainer = Trainer(MLP, ADAM)
    result = fit_from_initial_weights(trainer, make_training_task(row_count))
    buffers = trainer.model_spec.to_model_file_groups(result.weights)["buffers"]
    assert result.steps == buffers["norms.0.num_batches_tracked"] == step_count
    assert buffers["norms.0.num_batches_tracked"].dtype == np.int64
    assert np.isfinite(result.weights.parameters).all()
    assert buffers["norms.0.running_mean"].any()


def test_two_rounds_with_optimiser_state_equal_two_epochs():
    trainer, task = Trainer(MLP, ADAM), make_training_task(200, epochs=1)
    first = fit_from_initial_weights(trainer, task)
    second = trainer.fit(first.weights, replace(task, optimiser_state=first.optimiser_state))
    expected = fit_from_initial_weights(trainer, make_training_task(200, epochs=2))
    assert np.array_equal(second.weights.parameters, expected.weights.parameters)


def test_trainer_falls_back_to_eager_engine_without_compiler(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    trainer = Trainer(LAYERNORM, ADAM)
    eager = fit_from_initial_weights(trainer, make_training_task(100))
    fallback = fit_from_initial_weights(trainer, make_training_task(100, compiled=True))
    assert np.array_equal(eager.weights.parameters, fallback.weights.parameters)
    assert "plain engine" in caplog.text


def test_torch_optimiser_selects_eager_engine():
    trainer = Trainer(LAYERNORM, Optimiser("adamw", 0))
    eager_engine = trainer.select_cpu_engine(make_training_task(9))
    assert trainer.select_cpu_engine(make_training_task(9, compiled=True)) is eager_engine


def test_concurrent_sites_share_one_trainer():
    architecture = Architecture("residual", 11, (128, 64, 32, 15), 2, 0)  # slow to construct
    with ThreadPoolExecutor(8) as executor:
        jobs = [executor.submit(get_shared_trainer, architecture, SGD, "cpu") for _ in range(8)]
    assert len({job.result() for job in jobs}) == 1
