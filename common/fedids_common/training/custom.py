"""Plug-in networks, and the validation that one must pass before any site trains it."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from fedids_base.errors import FedidsError
from fedids_common.model.inference import OnnxGraph
from fedids_common.plugins import NETWORKS, format_plugin_name
from fedids_common.training.architecture import Architecture
from fedids_common.training.export import export_onnx


class CustomNetwork(nn.Module):
    """A wrapper that ignores `masks`, because a plug-in samples its own dropout."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        factory, settings = NETWORKS[architecture.kind], dict(architecture.plugin_settings)
        assert factory, f"{architecture.kind} is a built-in network"
        # The attribute's name is the prefix of the tensor names in model files.
        self.own = factory(architecture.input_width, architecture.output_width, **settings)
        if not isinstance(self.own, nn.Module):
            cause = f"has the type {type(self.own).__name__}"
            raise _make_error(architecture, cause, "return a torch.nn.Module")

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Tensor:
        logits: Tensor = self.own(x)
        return logits


def validate_network(network: nn.Module, architecture: Architecture) -> None:
    """Raise unless `network` is trainable and its ONNX export gives the same logits."""
    network = network.get_submodule("layers" if architecture.is_autoencoder else "")
    network, rng = copy.deepcopy(network), np.random.default_rng(0)
    parameters = dict(network.named_parameters())
    tensors = parameters | dict(network.named_buffers())
    if names := tensors.keys() ^ network.state_dict().keys():
        cause = f"has a tied weight or non-persistent buffer, {min(names).removeprefix('own.')}"
        raise _make_error(architecture, cause, "untie it or make it persistent")
    is_trainable = [p.dtype == torch.float32 and p.requires_grad for p in parameters.values()]
    if not parameters or not all(is_trainable):
        cause = "needs float32 parameters, none frozen"
        raise _make_error(architecture, cause, "register frozen tensors as buffers")
    with torch.no_grad():  # a zero-initialised layer would hide errors in the layers before it
        for parameter in parameters.values():
            parameter.add_(torch.tensor(rng.normal(0, 0.01, parameter.shape)).float())
    x = rng.normal(size=(5, architecture.input_width)).astype(np.float32)
    logits = network(torch.tensor(x))
    if not isinstance(logits, Tensor) or logits.shape != (len(x), architecture.output_width):
        kind = "values" if architecture.is_autoencoder else "logits"
        cause = f"does not give {architecture.output_width} {kind} for each row"
        raise _make_error(architecture, cause, "change its output layer")
    weights = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    try:
        saved = OnnxGraph(export_onnx(network, x.shape[1]), weights).compute_logits(x)
    except ValueError as error:
        cause = f"cannot be saved ({' '.join(str(error).split())[:200]})"
        raise _make_error(architecture, cause, "use other layers") from error
    if saved.shape != logits.shape or not np.allclose(saved, logits.detach().numpy(), 1e-3, 1e-4):
        raise _make_error(architecture, "gives different logits after export", "use other layers")
    gradients = torch.autograd.grad(logits.sum(), list(parameters.values()), allow_unused=True)
    if unused := [name for name, grad in zip(parameters, gradients, strict=True) if grad is None]:
        raise _make_error(architecture, f"never uses {unused[0].removeprefix('own.')}", "remove it")


def _make_error(architecture: Architecture, cause: str, remedy: str) -> FedidsError:
    return FedidsError(f"The network {format_plugin_name(architecture.kind)} {cause}", f"{remedy}.")
