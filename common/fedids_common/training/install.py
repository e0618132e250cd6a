"""A program that precompiles the presets' training steps into this installation."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedids_common.conversations.plan import derive_conversation_plan
from fedids_common.plan import Plan
from fedids_common.planning.presets import PRESETS, make_plan
from fedids_common.planning.survey import list_possible_classes, resolve_plan
from fedids_common.training import step_cache
from fedids_common.training.model_spec import ModelSpec
from fedids_proto.v1 import federation_pb2 as pb

_MAX_COMPILERS = 4  # each takes about a gigabyte of memory
_MAX_CLASSES = 4  # of the four-class task's five possible classes, each known data set has four


def install_plan(plan: Plan) -> list[Path]:
    """Install the step and model spec that `plan` uses on flow logs, and return their paths."""
    classes = list_possible_classes(plan)[:_MAX_CLASSES]
    survey = pb.Survey(classes=dict.fromkeys(classes, plan.max_rows))
    architecture, optimiser = step_cache.get_step_config(resolve_plan(plan, [survey]))
    if not (library_path := step_cache.get_installed_step_path(architecture, optimiser)).exists():
        # The newline is part of a single write, because several jobs print concurrently.
        name = f"{plan.preset} ({plan.task}, {plan.local.loss})"
        print(f"Compiling the training step of {name}.\n", end="", flush=True)
        step_cache.compile_step(architecture, optimiser, library_path)
    return [library_path, ModelSpec(architecture, plan.seed).install()]


def main() -> None:
    if not step_cache.has_compiler():
        sys.exit("Compiling needs Linux and g++, so training will use the slower plain engine.")
    plans = [*map(make_plan, reversed(PRESETS)), derive_conversation_plan(make_plan())]
    plans += [make_plan(task="four-class"), make_plan(task="anomaly"), make_plan(loss="focal")]
    try:
        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_COMPILERS)) as executor:
            current_paths = {path for paths in executor.map(install_plan, plans) for path in paths}
    except (OSError, RuntimeError) as error:
        sys.exit(f"Compiling failed ({error}), so training will use the slower plain engine.")
    for stale_path in set(step_cache.INSTALL_DIRECTORY.iterdir()) - current_paths:
        stale_path.unlink()


if __name__ == "__main__":
    main()
