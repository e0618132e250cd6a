"""The cache of compiled steps: in the installation, or else in the user's cache directory."""

import fcntl
import hashlib
import json
import logging
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from fedids_base.files import atomic_write
from fedids_common.features import Pipeline
from fedids_common.plan import Plan
from fedids_common.training.architecture import Architecture
from fedids_common.training.optimiser import Optimiser

log = logging.getLogger(__name__)
INSTALL_DIRECTORY = Path(sys.prefix, "share", "fedids")

# The modules whose text is part of the cache key, for a step and for a model spec.
_NETWORK_SOURCES = "../losses architecture model_spec networks"
_STEP_SOURCES = f"{_NETWORK_SOURCES} aoti criterion optimiser step training_task"
_SPEC_SOURCES = f"{_NETWORK_SOURCES} export operators"
_X86_64_V3 = {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}


def has_compiler() -> bool:
    return sys.platform == "linux" and bool(shutil.which(os.environ.get("CXX", "g++")))


def get_step_config(plan: Plan) -> tuple[Architecture, Optimiser]:
    """Return what identifies the step of `plan`, unless a fitted encoding changes the width."""
    optimiser = Optimiser.from_plan(plan)
    return Architecture.from_plan(plan, Pipeline.from_plan(plan).width), optimiser


def get_installed_step_path(architecture: Architecture, optimiser: Optimiser) -> Path:
    key = _compute_key(_serialize_config(architecture, optimiser), _STEP_SOURCES)
    return INSTALL_DIRECTORY / f"step-{key}.so"


def get_installed_spec_path(architecture: Architecture) -> Path:
    return INSTALL_DIRECTORY / f"spec-{_compute_key(architecture, _SPEC_SOURCES)}.fedids"


def ensure_step_library(architecture: Architecture, optimiser: Optimiser) -> Path:
    """Return the path of the step's library, compiling it unless it is installed or cached."""
    if (path := get_installed_step_path(architecture, optimiser)).exists():
        return path
    if not has_compiler():
        raise OSError("this machine is not Linux or has no g++")
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedids")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = directory / path.name
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one site compiles while the machine's others wait
        if not path.exists():
            log.info("Compiling the training step, once for this network.")
            compile_step(architecture, optimiser, path)
    return path


def compile_step(architecture: Architecture, optimiser: Optimiser, output_path: Path) -> None:
    """Compile in a subprocess, so that the site does not retain the compiler's memory."""
    with TemporaryDirectory(prefix="fedids-") as directory, atomic_write(output_path) as path:
        program = sys.executable, "-P", "-m", f"{__package__}.aoti"
        command = *program, _serialize_config(architecture, optimiser), str(path)
        directories = {"TORCHINDUCTOR_CACHE_DIR": directory, "TMPDIR": directory}
        environment = os.environ | directories | _get_target_environment()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr.strip().rpartition("\n")[2][:200])


@cache
def _get_target_environment() -> dict[str, str]:
    """Make torch compile for a common CPU level, because an image runs on other machines.

    The level is part of the cache key, so an older CPU never loads a library that would crash it.
    """
    if platform.machine() != "x86_64" or sys.platform != "linux":
        march, capability = "", "default"  # the compiler's baseline
    elif set(Path("/proc/cpuinfo").read_text().split()) >= _X86_64_V3:
        march, capability = "x86-64-v3", "avx2"
    else:
        march, capability = "x86-64", "default"
    return {"TORCHINDUCTOR_CPP_MARCH": march, "ATEN_CPU_CAPABILITY": capability}


def _serialize_config(architecture: Architecture, optimiser: Optimiser) -> str:
    arguments = optimiser.name.lower(), float(optimiser.momentum)
    return json.dumps([asdict(architecture), arguments, asdict(optimiser.loss)])


def _compute_key(config: object, modules: str) -> str:
    key = config, _get_target_environment(), _read_build_inputs(modules)
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


@cache
def _read_build_inputs(modules: str) -> list[str]:
    sources = [(Path(__file__).parent / f"{name}.py").read_text() for name in modules.split()]
    return [version("torch"), platform.machine(), *sources]
