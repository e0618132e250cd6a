"""CPU microseconds per training step in each engine, and in a PyTorch loop with a DataLoader."""

import time

import numpy as np
import torch

from fedids_common.planning.presets import make_plan
from fedids_common.training.architecture import Architecture
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer
from fedids_common.training.training_task import TrainingTask
from plain_torch import build_network, build_optimiser, fit_model

ROW_COUNT, EPOCHS, REPEATS = 1600, 5, 7
STEP_COUNT = ROW_COUNT // 64 * EPOCHS


def measure_step_times(preset):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(ROW_COUNT, 11)).astype(np.float32), rng.integers(0, 2, ROW_COUNT)
    plan = make_plan(preset, classes=("benign", "malicious"))
    trainer = Trainer(
        Architecture.from_plan(plan, 11), Optimiser(plan.local.optimiser, plan.local.momentum)
    )
    model, weights = build_network(preset), trainer.model_spec.get_initial_weights()

    def run_engine(compiled):
        trainer.fit(
            weights,
            TrainingTask(x, y, EPOCHS, 64, plan.local.learning_rate, rng, compiled=compiled),
        )

    jobs = {
        "PyTorch loop": lambda: fit_model(model, build_optimiser(preset, model), x, y, EPOCHS),
        "plain engine": lambda: run_engine(False),
        "compiled engine": lambda: run_engine(True),
    }
    times = {name: [] for name in jobs}
    for _ in range(1 + REPEATS):  # interleaved, so that background load affects all jobs equally
        for name, job in jobs.items():
            start_time = time.process_time()
            job()
            times[name].append((time.process_time() - start_time) / STEP_COUNT * 1e6)
    return {name: float(np.median(samples[1:])) for name, samples in times.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for preset in ("exp1", "exp2"):
        step_times = measure_step_times(preset)
        for name, microseconds in step_times.items():
            speedup = step_times["PyTorch loop"] / microseconds
            print(f"{preset} {name:16} {microseconds:6.0f} µs per step, {speedup:.1f}x")
