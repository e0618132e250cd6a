"""The conversion of a trained model to a self-contained ONNX file or to a torch module."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fedids_base.errors import FedidsError
from fedids_common.model.file import Model
from fedids_common.plugins import format_plugin_name, register_anonymous_plugin
from fedids_common.training.architecture import Architecture

if TYPE_CHECKING:
    from torch import nn


def convert_to_onnx(model: Model) -> bytes:
    """Serialise the graph of `model` with its weights, and with probabilities before its logits."""
    model.classify(np.zeros((1, model.pipeline.width), np.float32))  # validates the graph
    proto = onnx.load_model_from_string(model.groups["graph"]["onnx"].tobytes())
    graph, weights = proto.graph, model.groups["parameters"] | model.groups["buffers"]
    graph.initializer.extend(
        numpy_helper.from_array(weights[i.name], i.name) for i in graph.input[1:]
    )
    del graph.input[1:]
    graph.output.append(graph.output[0])
    graph.output[0].name = "probabilities"
    graph.node.append(helper.make_node("Softmax", [graph.output[1].name], ["probabilities"]))
    helper.set_model_props(proto, {"classes": json.dumps(model.classes)})
    return bytes(proto.SerializeToString())


def convert_to_torch(model: Model, factory: Callable[..., nn.Module] | None) -> nn.Module:
    """Build the network of `model` with a copy of its weights. `factory` replaces its plug-in."""
    import torch

    from fedids_common.training.networks import build_network

    model.classify(np.zeros((1, model.pipeline.width), np.float32))  # validates the graph
    plan = model.header.plan
    if factory:
        plan = plan.model_copy(update={"network": register_anonymous_plugin(factory, "network")})
    with torch.device("meta"):  # which neither allocates memory nor draws random numbers
        network = build_network(Architecture.from_plan(plan, model.pipeline.width))
    weights = model.groups["parameters"] | model.groups["buffers"]
    try:
        network.load_state_dict({n: torch.tensor(a) for n, a in weights.items()}, assign=True)
    except RuntimeError as error:
        cause = f"The network {format_plugin_name(plan.network)} does not fit the model's weights"
        raise FedidsError(cause, "pass the function that it was trained with.") from error
    return getattr(network, "own", network).eval()
