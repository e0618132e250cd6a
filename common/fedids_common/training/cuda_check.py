"""Training on CUDA, with each engine checked against the CPU on one batch before its first task."""

import threading
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedids_common.tensors import Array, Weights
from fedids_common.training.cuda_engine import BatchedCudaEngine
from fedids_common.training.eager_engine import EagerEngine
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.noise import NoiseConfig
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.training_task import TrainingResult, TrainingTask

_TOLERANCE = 0.02  # relative, in the L1 norm; it allows for cuDNN's 10-bit TF32 arithmetic
_ROW_COUNT = 50  # under the default batch size, so that the batch is padded


class CheckedCudaEngine:
    def __init__(self, spec: ModelSpec, optimiser: Optimiser, device: str = "cuda") -> None:
        self._spec, self._optimiser, self._device = spec, optimiser, device
        # The stacked step implements only the unweighted cross-entropy.
        is_built_in = optimiser.is_flat and not spec.architecture.is_plugin
        self._can_stack = is_built_in and optimiser.loss.is_default
        self._checked: set[object] = set()
        self._lock = threading.Lock()

    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult:
        """Train on the device, or raise RuntimeError if it fails or disagrees with the CPU."""
        with self._lock:
            is_stacked = self._can_stack and not task.noise
            engine = self._batched_engine if is_stacked else self._eager_engine
            if (key := (task.compiled, task.batch_size, bool(task.noise))) not in self._checked:
                self._check_engine(engine, task)
                self._checked.add(key)
        return engine.fit(weights, task)

    def _check_engine(self, engine: BatchedCudaEngine | EagerEngine, task: TrainingTask) -> None:
        reference = EagerEngine(self._spec, self._optimiser, "cpu")
        expected, actual = self._run_step(reference, task), self._run_step(engine, task)
        # A plug-in samples its own dropout, which differs between devices as it does between seeds.
        is_plugin = self._spec.architecture.is_plugin
        reseeded = self._run_step(reference, task, seed=1) if is_plugin else expected
        for name, values in expected.items():
            error, spread = (np.abs(other[name] - values).sum() for other in (actual, reseeded))
            if not error <= _TOLERANCE * np.abs(values).sum() + 2 * spread:  # also true for NaN
                raise RuntimeError(f"its {name} after one step differed from the CPU's")

    def _run_step(
        self, engine: BatchedCudaEngine | EagerEngine, task: TrainingTask, seed: int = 0
    ) -> dict[str, Array]:
        """Return the changes from one step on synthetic rows, which reveal none of the site's."""
        architecture, initial = self._spec.architecture, self._spec.get_initial_weights()
        rng, row_count = np.random.default_rng(0), min(_ROW_COUNT, task.batch_size)
        x = rng.standard_normal((row_count, architecture.input_width), np.float32)
        y = rng.integers(architecture.class_count, size=row_count)
        # The offset stops Adam from amplifying the rounding error in a gradient of zero.
        offset = np.full(self._spec.parameters.size, 1e-4)
        noise = task.noise and NoiseConfig(multiplier=0, sample_rate=1, steps=1)
        rng = np.random.default_rng(seed)
        probe = TrainingTask(x, y, 1, task.batch_size, 0.1, rng, offset=offset, noise=noise)
        result = engine.fit(initial, replace(probe, compiled=task.compiled))
        return {
            "parameters": result.weights.parameters - initial.parameters,
            "buffers": result.weights.buffers - initial.buffers,
            "gradient": result.optimiser_state["first_moment"],
            "loss": np.array(result.loss),
        }

    @cached_property
    def _batched_engine(self) -> BatchedCudaEngine:
        return BatchedCudaEngine(self._spec, self._optimiser, self._device)

    @cached_property
    def _eager_engine(self) -> EagerEngine:
        return EagerEngine(self._spec, self._optimiser, self._device)
