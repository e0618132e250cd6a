"""Without a GPU, these tests run the stacked step on the CPU, with no CUDA graph."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedids_common.training.cuda_engine import BatchedCudaEngine
from fedids_common.training.eager_engine import EagerEngine
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.trainer import Trainer
from support.training_tasks import (
    ADAM,
    LAYERNORM,
    MLP,
    SGD,
    SMALL_RESIDUAL,
    assert_results_close,
    fit_from_initial_weights,
    make_task_with_corrections,
    make_training_task,
)

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(scope="module", params=[(MLP, ADAM), (SMALL_RESIDUAL, SGD), (LAYERNORM, SGD)])
def trainer(request):
    return Trainer(*request.param)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=requires_gpu)])
def engine(request, trainer):
    return BatchedCudaEngine(trainer.model_spec, trainer.optimiser, request.param)


@pytest.fixture(scope="module")
def stacked_results(engine, trainer):
    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(lambda job: engine.fit(*job), make_jobs(trainer)))


def make_jobs(trainer):
    warm_up = fit_from_initial_weights(trainer, make_task_with_corrections(trainer, 64))
    tasks = [
        make_task_with_corrections(trainer, 150),
        make_task_with_corrections(trainer, 20, learning_rate=0.003, epochs=3),
        make_task_with_corrections(trainer, 65, optimiser_state=warm_up.optimiser_state),
        make_task_with_corrections(trainer, 128, pull=0.1, epochs=1),
    ]
    specs = (ModelSpec(trainer.model_spec.architecture, seed) for seed in range(len(tasks)))
    return [(spec.get_initial_weights(), task) for spec, task in zip(specs, tasks, strict=True)]


def test_stacked_sites_match_eager_engine(trainer, stacked_results):
    for result, job in zip(stacked_results, make_jobs(trainer), strict=True):
        assert_results_close(result, trainer.fit(*job))


def test_site_result_is_independent_of_other_sites(trainer, engine, stacked_results):
    result = engine.fit(*make_jobs(trainer)[1])
    assert all(map(np.array_equal, result.weights, stacked_results[1].weights, strict=True))


def test_unfused_step_runs_if_compiling_fails(monkeypatch, caplog):
    def compile_graph(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("torch._inductor.compile", compile_graph)
    trainer = Trainer(LAYERNORM, SGD)
    engine = BatchedCudaEngine(trainer.model_spec, SGD, "cpu")
    weights, task = make_jobs(trainer)[0]
    result = engine.fit(weights, replace(task, compiled=True))
    assert_results_close(result, trainer.fit(*make_jobs(trainer)[0]))
    assert "unfused" in caplog.text


@requires_gpu
def test_fused_step_matches_eager_engine(trainer, caplog):
    engine = BatchedCudaEngine(trainer.model_spec, trainer.optimiser, "cuda")
    jobs = [(weights, replace(task, compiled=True)) for weights, task in make_jobs(trainer)]
    for result, job in zip(engine.fit_all(jobs), make_jobs(trainer), strict=True):
        assert_results_close(result, trainer.fit(*job))
    assert "unfused" not in caplog.text


@requires_gpu
def test_eager_engine_on_cuda_matches_cpu():
    spec = ModelSpec(SMALL_RESIDUAL)
    engines = (EagerEngine(spec, SGD, device) for device in ("cuda", "cpu"))
    weights = spec.get_initial_weights()
    assert_results_close(*(engine.fit(weights, make_training_task(150, 3)) for engine in engines))
