"""Ahead-of-time compilation of `TrainingStep` (forward, backward and update) with Inductor.

torch has no public API for this, so all the private names are in this file. If one fails, training
falls back to the eager engine. `step_cache` runs this module as a program to compile one step.
"""

import json
import shutil
import sys
from dataclasses import replace

import torch
from torch import Tensor
from torch._inductor import aot_compile, cpp_builder, lowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fedids_common.losses import Loss
from fedids_common.training.architecture import Architecture
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.networks import build_network
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.step import TrainingStep
from fedids_common.training.training_task import StepInputs, StepState, make_initial_state

_OPTIONS = {
    "cpp.threads": 1,
    "cpp.enable_floating_point_contract_flag": "fast",
    "pattern_matcher": False,  # it would undo _DECOMPOSITIONS
    # Both options save seconds. The first skips the trial builds that probe the CPU's features.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
}
# addmm starts with a slow copy of the bias, whereas this addition is fused into the next loop.
_DECOMPOSITIONS = {torch.ops.aten.addmm.default: lambda bias, x, weight: x.mm(weight) + bias}


def compile_step(architecture: Architecture, optimiser: Optimiser) -> str:
    """Return the path of a library that takes the state, the inputs and a batch of 2+ rows."""
    spec, network, row_count = ModelSpec(architecture), build_network(architecture), 61
    state = [torch.tensor(array) for array in make_initial_state(spec.get_initial_weights(), {})]
    input_shapes = (), (architecture.class_count,), (), (spec.parameters.size,)
    static = (*state, *map(torch.zeros, input_shapes))
    x, y = torch.zeros(row_count, architecture.input_width), torch.zeros(row_count).long()
    batch = x, y, torch.zeros(row_count, architecture.mask_width)  # float masks are far faster

    def run_step(*tensors: Tensor) -> tuple[Tensor]:
        traced_state = StepState(*tensors[: len(state)])
        inputs = StepInputs(*tensors[len(state) : len(static)])
        TrainingStep(network, spec, optimiser, traced_state)(inputs, *tensors[len(static) :])
        return (traced_state.steps + 0,)  # a graph must have an output

    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in static]
    for tensor in batch:  # the row count is dynamic, so that a short last batch is fast too
        dims = [DimDynamic.DUCK, DimDynamic.STATIC][: tensor.dim()]
        fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dims)))
    graph = make_fx(run_step, _DECOMPOSITIONS, tracing_mode="symbolic")(*fakes)
    return str(aot_compile(graph, (*static, *batch), options=dict(_OPTIONS)))


def _patch_inductor() -> None:
    # Inductor would use Welford's slower variance algorithm for a batch of unknown size.
    lowering.use_two_step_variance = lambda *_, **__: True
    # Linking libtorch.so would pull in the CUDA libraries, which are slow to load.
    get_args = cpp_builder._get_torch_related_args
    cpp_builder._get_torch_related_args = lambda *a, **k: (*get_args(*a, **k)[:2], ["torch_cpu"])


if __name__ == "__main__":
    fields, optimiser_args, loss_fields = json.loads(sys.argv[1])
    fields["hidden"] = tuple(fields["hidden"])
    _patch_inductor()
    optimiser = replace(Optimiser(*optimiser_args), loss=Loss(**loss_fields))
    shutil.copyfile(compile_step(Architecture(**fields), optimiser), sys.argv[2])
