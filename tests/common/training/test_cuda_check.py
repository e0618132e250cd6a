"""The CUDA engines run on the CPU here, where faults can be injected without a GPU."""

from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

import fedids
from fedids_client.site import Site
from fedids_common.training import compute, cuda_check, cuda_engine, eager_engine, stacked_step
from fedids_common.training.model_spec import seed_torch
from fedids_common.training.noise import NoiseConfig
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer, _create_cached_trainer
from support.training_tasks import (
    ADAM,
    LAYERNORM,
    MLP,
    SGD,
    SMALL_RESIDUAL,
    build_gru_network,
    fit_from_initial_weights,
    make_training_task,
)

TRAIN_OPTIONS = {"clients": 3, "rounds": 3, "epochs": 1, "round_rows": 128}


@pytest.fixture(autouse=True)
def emulated_cuda(monkeypatch):
    engine_class = partial(cuda_check.CheckedCudaEngine, device="cpu")
    monkeypatch.setattr(cuda_check, "CheckedCudaEngine", engine_class)
    monkeypatch.setattr(compute, "_has_cuda", lambda: True)
    yield
    _create_cached_trainer.cache_clear()


def scale_loss(monkeypatch, factor):
    compute_loss = stacked_step._StackedStep.compute_loss
    monkeypatch.setattr(
        stacked_step._StackedStep, "compute_loss", lambda *args: compute_loss(*args) * factor
    )


def inject_step_error(monkeypatch, step_count, error):
    counter = count()

    def run_step(step):
        if next(counter) >= step_count:
            raise error
        step()

    monkeypatch.setattr(cuda_engine, "_capture_graph", lambda step, _: partial(run_step, step))


def inject_capture_error(monkeypatch):
    def capture_graph(*_):
        raise RuntimeError("operation not permitted when stream is capturing\nCompile with DSA.")

    monkeypatch.setattr(cuda_engine, "_capture_graph", capture_graph)


def disable_padding_mask(monkeypatch):
    monkeypatch.setattr(stacked_step, "_MaskedBatchNorm", lambda _: torch.enable_grad())


@pytest.mark.parametrize(
    ("inject_fault", "reason"),
    [
        (partial(scale_loss, factor=1.05), "differed from the CPU's."),
        (partial(scale_loss, factor=np.nan), "differed from the CPU's."),
        (disable_padding_mask, "differed from the CPU's."),
        (inject_capture_error, "when stream is capturing."),
        (partial(inject_step_error, step_count=2, error=torch.OutOfMemoryError()), "MemoryError."),
    ],
)
def test_cuda_fault_gives_cpu_result_and_one_warning(monkeypatch, caplog, inject_fault, reason):
    inject_fault(monkeypatch)
    trainer, cpu_trainer = Trainer(SMALL_RESIDUAL, ADAM, "cuda"), Trainer(SMALL_RESIDUAL, ADAM)
    expected = fit_from_initial_weights(cpu_trainer, make_training_task(150))
    for _ in range(2):
        result = fit_from_initial_weights(trainer, make_training_task(150))
        assert np.array_equal(result.weights.parameters, expected.weights.parameters)
    (message,) = caplog.messages
    assert message.startswith("Training on the CPU")
    assert message.endswith(reason)


@pytest.mark.parametrize(
    ("architecture", "optimiser", "options"),
    [
        (MLP, ADAM, {}),
        (SMALL_RESIDUAL, Optimiser("AdaBoB", 0), {"batch_size": 16}),
        (MLP, Optimiser("adamw", 0), {}),
        (LAYERNORM, SGD, {"noise": NoiseConfig(1, 0.5, 2)}),
    ],
)
def test_correct_engine_passes_check(architecture, optimiser, options):
    trainer = Trainer(architecture, optimiser, "cuda")
    fit_from_initial_weights(trainer, make_training_task(64, **options))
    assert trainer.device == "cuda"


def test_plugin_with_dropout_passes_check(monkeypatch, caplog):
    seeds = count()  # as on a GPU, the dropout masks differ from the CPU's
    monkeypatch.setattr(eager_engine, "seed_torch", lambda *_: seed_torch(next(seeds)))
    fedids.train(None, network=build_gru_network, **TRAIN_OPTIONS)
    assert next(seeds) > 9
    assert "CUDA failed" not in caplog.text


def test_full_card_during_run_loses_no_round(monkeypatch, caplog):
    inject_step_error(monkeypatch, 2, torch.OutOfMemoryError("CUDA out of memory."))
    history = fedids.train(None, **TRAIN_OPTIONS).metrics["history"]
    assert [len(record["completed"]) for record in history] == [3, 3, 3]
    assert caplog.text.count("since CUDA failed: CUDA out of memory.") == 1


def test_site_reports_cpu_after_fallback(monkeypatch):
    inject_capture_error(monkeypatch)
    devices, handle = [], Site.handle

    def record_device(site, task):
        reply = handle(site, task)
        devices.append((site.device, reply.cuda_failed))
        return reply

    monkeypatch.setattr(Site, "handle", record_device)
    fedids.train(None, **TRAIN_OPTIONS | {"rounds": 1})
    assert (devices[0], devices[-1]) == (("cuda", False), ("cpu", True))
