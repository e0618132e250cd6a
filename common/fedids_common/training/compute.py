"""The device and engine that a site trains with. Each site chooses them, not the plan."""

import ctypes
from dataclasses import dataclass
from functools import cache

from fedids_base.errors import FedidsError, get_choice
from fedids_common.plan import Plan
from fedids_common.training import step_cache
from fedids_common.training.trainer import Trainer


@dataclass(frozen=True)
class ComputeConfig:
    device: str = "auto"
    engine: str = "auto"

    def __post_init__(self) -> None:
        get_choice("device", self.device, dict.fromkeys(("auto", "cpu", "cuda")))
        get_choice("engine", self.engine, dict.fromkeys(("auto", "plain", "compiled")))

    def should_compile(self, trainer: Trainer, planned_steps: float) -> bool:
        """Decide without the user's cache, so that a seeded run has one result, cached or not."""
        if self.engine != "auto":
            return self.engine == "compiled"
        tensor_count = len(trainer.model_spec.parameters.spans)
        # Both are seconds on one core, and scale alike with the CPU's speed. CUDA's are similar.
        saving, cost = planned_steps * (90 + 11 * tensor_count) * 1e-6, 10 + 0.15 * tensor_count
        is_installed = trainer.device == "cpu" and trainer.is_installed
        return is_installed or (saving > cost and step_cache.has_compiler())

    def needs_torch(self, plan: Plan) -> bool:
        """Return whether sites must import torch for `plan`, whose classes must be resolved."""
        if self.engine == "plain" or plan.privacy.epsilon or self.resolve_device() == "cuda":
            return True
        return not step_cache.get_installed_step_path(*step_cache.get_step_config(plan)).exists()

    def resolve_device(self) -> str:
        if self.device != "cpu" and _has_cuda():
            return "cuda"
        if self.device == "cuda":
            raise FedidsError("PyTorch finds no CUDA device on this machine", "use --device cpu.")
        return "cpu"


@cache
def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # without the driver, the slow torch import is unnecessary
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
