"""Microseconds per training step of one site, in each engine, on one CPU core and on a GPU.

python benchmarks/gpu.py [PRESET ...]
"""

import sys
import time
from functools import partial

import numpy as np

from fedids_common.planning.presets import make_plan
from fedids_common.training.cuda_engine import BatchedCudaEngine
from fedids_common.training.step_cache import get_step_config
from fedids_common.training.trainer import Trainer
from fedids_common.training.training_task import TrainingTask

ROW_COUNT, EPOCHS, REPEATS = 1600, 5, 5


def measure_step_times(preset):
    cpu = Trainer(*get_step_config(make_plan(preset, classes=("benign", "malicious"))))
    cuda = BatchedCudaEngine(cpu.model_spec, cpu.optimiser, "cuda")
    rng, weights = np.random.default_rng(0), cpu.model_spec.get_initial_weights()
    x = rng.standard_normal((ROW_COUNT, cpu.model_spec.architecture.input_width), np.float32)
    y = rng.integers(0, 2, ROW_COUNT)

    def make_jobs(site_count, compiled):
        make_task = partial(TrainingTask, x, y, EPOCHS, 64, 0.01, compiled=compiled)
        return [(weights, make_task(site_rng)) for site_rng in rng.spawn(site_count)]

    cpu_job = make_jobs(1, compiled=True)[0]
    runs = {f"CPU, {type(cpu.select_cpu_engine(cpu_job[1])).__name__}": lambda: [cpu.fit(*cpu_job)]}
    for name, compiled in {"unfused": False, "fused": True}.items():
        for count in (1, 100):
            runs[f"CUDA, {name}, {count} sites"] = partial(cuda.fit_all, make_jobs(count, compiled))
    for name, run in runs.items():
        times = []
        for _ in range(1 + REPEATS):
            start_time = time.perf_counter()
            step_count = sum(result.steps for result in run())
            times.append(time.perf_counter() - start_time)
        yield name, np.median(times[1:]) / step_count * 1e6, times[0]


if __name__ == "__main__":
    for preset in sys.argv[1:] or ("default", "exp1", "exp2"):
        cpu_microseconds = None
        for name, microseconds, first_seconds in measure_step_times(preset):
            cpu_microseconds = cpu_microseconds or microseconds
            figures = f"{microseconds:7.1f} µs, {cpu_microseconds / microseconds:5.2f}x"
            print(f"{preset} {name:25} {figures}, first run {first_seconds:.1f} s", flush=True)
