"""The trainer, which selects an engine for each training task."""

import logging
import threading
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Protocol

from fedids_common.tensors import Weights
from fedids_common.training.architecture import Architecture
from fedids_common.training.compiled_engine import CompiledEngine
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.step_cache import ensure_step_library, get_installed_step_path
from fedids_common.training.training_task import TrainingResult, TrainingTask

log = logging.getLogger(__name__)


class Engine(Protocol):
    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult: ...


class Trainer:
    """A thread-safe trainer. No state carries over between calls, so sites can share one."""

    def __init__(
        self, architecture: Architecture, optimiser: Optimiser, device: str = "cpu"
    ) -> None:
        self.model_spec, self.optimiser, self.device = ModelSpec(architecture), optimiser, device
        self._architecture, self._engine_lock = architecture, threading.Lock()
        self._cuda_engine: Engine | None = None
        if device == "cuda":
            from fedids_common.training.cuda_check import CheckedCudaEngine

            self._cuda_engine = CheckedCudaEngine(self.model_spec, optimiser)

    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult:
        """Train `weights` on `task`. After any CUDA failure, this and later tasks use the CPU."""
        task = replace(task, pull=task.pull + self.optimiser.l2_penalty)
        if cuda_engine := self._cuda_engine:
            rng_state = task.rng.bit_generator.state
            try:
                return cuda_engine.fit(weights, task)
            except Exception as error:  # torch, its libraries and plug-ins share no narrower class
                self._disable_cuda(error)
            task.rng.bit_generator.state = rng_state
        with self._engine_lock:
            engine = self.select_cpu_engine(task)
        return engine.fit(weights, task)

    def select_cpu_engine(self, task: TrainingTask) -> Engine:
        return (self._use_compiled(task) and self._compiled_engine) or self._eager_engine

    def _use_compiled(self, task: TrainingTask) -> bool:
        has_plugin = self._architecture.is_plugin or self.optimiser.loss.is_plugin
        return task.compiled and self.optimiser.is_flat and not task.noise and not has_plugin

    def _disable_cuda(self, error: Exception) -> None:
        with self._engine_lock:
            if self._cuda_engine:
                reason = str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__
                log.warning("Training on the CPU, since CUDA failed: %s.", reason)
            self._cuda_engine, self.device = None, "cpu"

    @cached_property
    def is_installed(self) -> bool:
        """Whether this installation includes the compiled step."""
        return get_installed_step_path(self._architecture, self.optimiser).exists()

    @cached_property
    def _compiled_engine(self) -> Engine | None:
        try:
            library_path = ensure_step_library(self._architecture, self.optimiser)
            return CompiledEngine(self.model_spec, library_path)
        except (OSError, RuntimeError, AttributeError) as error:
            log.warning("Training with the plain engine, since compiling failed: %s.", error)
            return None

    @cached_property
    def _eager_engine(self) -> Engine:
        from fedids_common.training.eager_engine import EagerEngine

        return EagerEngine(self.model_spec, self.optimiser, "cpu")


_create_cached_trainer, _cache_lock = lru_cache(maxsize=4)(Trainer), threading.Lock()


def get_shared_trainer(architecture: Architecture, optimiser: Optimiser, device: str) -> Trainer:
    with _cache_lock:  # otherwise each thread that misses the cache would allocate its own engine
        return _create_cached_trainer(architecture, optimiser, device)
