import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fedids_common.planning.presets import make_plan
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_common.training import step_cache
from fedids_common.training.compiled_engine import CompiledEngine
from fedids_common.training.install import install_plan
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.trainer import Trainer
from fedids_flows.datasets.synthetic import generate_flows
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

pytestmark = pytest.mark.skipif(not step_cache.has_compiler(), reason="there is no C++ compiler")


@pytest.mark.parametrize(("architecture", "optimiser"), [(MLP, ADAM), (SMALL_RESIDUAL, SGD)])
def test_compiled_engine_matches_eager_engine(architecture, optimiser):
    trainer = Trainer(architecture, optimiser)
    initial = trainer.model_spec.get_initial_weights()
    task = make_task_with_corrections(trainer, 150, compiled=True)
    expected = trainer.fit(initial, make_task_with_corrections(trainer, 150))
    assert isinstance(trainer.select_cpu_engine(task), CompiledEngine)
    assert np.abs(expected.weights.parameters - initial.parameters).max() > 0.01
    assert_results_close(trainer.fit(initial, task), expected)


def test_result_is_independent_of_thread_count():
    trainer = Trainer(MLP, ADAM)

    def fit_parameters(_=None):
        task = make_training_task(20_000, compiled=True, batch_size=8192)
        return fit_from_initial_weights(trainer, task).weights.parameters.tobytes()

    results = set()
    for thread_count in (1, 4, torch.get_num_threads()):
        torch.set_num_threads(thread_count)
        with ThreadPoolExecutor(3) as executor:
            results |= {fit_parameters(), *executor.map(fit_parameters, range(3))}
        assert torch.get_num_threads() == thread_count
    assert len(results) == 1


def test_out_of_range_label_raises_without_crashing():
    task = make_training_task(64, y=np.full(64, 7), compiled=True)
    with pytest.raises(RuntimeError):
        fit_from_initial_weights(Trainer(MLP, ADAM), task)


@pytest.fixture
def install_directory(tmp_path, monkeypatch):
    """An installation that has the step of exp1, but not yet its model spec."""
    library_path = step_cache.ensure_step_library(MLP, ADAM)
    monkeypatch.setattr(step_cache, "INSTALL_DIRECTORY", tmp_path)
    step_cache.get_installed_step_path(MLP, ADAM).symlink_to(library_path)
    return tmp_path


@pytest.mark.parametrize("architecture", [MLP, LAYERNORM, SMALL_RESIDUAL])
@pytest.mark.parametrize("seed", [42, 0, 2**40 + 1])
def test_installed_spec_has_same_initial_weights(tmp_path, monkeypatch, architecture, seed):
    monkeypatch.setattr(step_cache, "INSTALL_DIRECTORY", tmp_path)
    expected = ModelSpec(architecture, seed).get_initial_weights()
    ModelSpec(architecture).install()
    monkeypatch.delattr(ModelSpec, "_create_tensors")
    actual = ModelSpec(architecture, seed).get_initial_weights()
    # Without fused multiply-add, torch rounds the last bit differently.
    tolerance = 1e-7 * (torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"))
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), 0, tolerance)


def test_result_is_independent_of_earlier_tasks():
    trainer = Trainer(MLP, ADAM)
    first = fit_from_initial_weights(trainer, make_training_task(100, compiled=True))
    expected = first.weights.parameters.copy()
    for batch_size in (64, 16):
        task = make_task_with_corrections(trainer, 150, compiled=True, batch_size=batch_size)
        fit_from_initial_weights(trainer, task)
        repeated = fit_from_initial_weights(trainer, make_training_task(100, compiled=True))
        assert np.array_equal(repeated.weights.parameters, expected)
        assert not np.shares_memory(repeated.weights.parameters, first.weights.parameters)


def test_installed_four_class_step_fits_four_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(step_cache, "INSTALL_DIRECTORY", tmp_path)
    monkeypatch.setattr(step_cache, "compile_step", lambda *_: None)
    plan = make_plan(task="four-class")
    config = step_cache.get_step_config(resolve_plan_from_flows(plan, generate_flows(2000, 1)))
    assert step_cache.get_installed_step_path(*config) in install_plan(plan)


def test_installed_preset_trains_without_torch_on_any_core_count(install_directory):
    install_plan(make_plan("exp1"))
    program = f"""
import os, sys, pathlib, fedids
from fedids_common.training import step_cache
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:int(sys.argv[1])])
step_cache.INSTALL_DIRECTORY = pathlib.Path({str(install_directory)!r})
history = fedids.train(None, preset="exp1", rounds=3, seed=1, device="cpu").metrics["history"]
assert not {{"torch", "sklearn"}} & set(sys.modules)
print([record["loss"] for record in history])"""
    environment = os.environ | {"CXX": "none"}
    single_core, multi_core = (
        subprocess.check_output([sys.executable, "-c", program, core_count], env=environment)
        for core_count in ("1", "8")
    )
    assert single_core == multi_core != b""
