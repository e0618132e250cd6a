"""The weight layout, initial weights and ONNX graph of an architecture."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.model.inference import OnnxGraph
from fedids_common.plan import Plan
from fedids_common.storage.bundle import BundleFormat
from fedids_common.tensors import Array, TensorGroups, TensorLayout, Tensors, Weights
from fedids_common.training.architecture import Architecture
from fedids_common.training.step_cache import get_installed_spec_path

if TYPE_CHECKING:
    from torch import nn

MAX_PARAMETERS = 1_500_000  # two vectors of this size fit in one message
_DEFAULT_SEED = Plan().seed
_FORMAT = BundleFormat("blueprint", 1)
_TORCH_RNG_LOCK = threading.Lock()


@contextmanager
def seed_torch(seed: int, device: str = "cpu") -> Iterator[None]:
    """Lock and seed torch's global generator, and restore its state on exit."""
    import torch

    with _TORCH_RNG_LOCK, torch.random.fork_rng(devices=[0] if device == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        yield


class ModelSpec:
    """An architecture's tensors and graph. An installed spec loads without importing torch."""

    def __init__(self, architecture: Architecture, seed: int = _DEFAULT_SEED) -> None:
        self.architecture, self._seed = architecture, seed
        self._path = get_installed_spec_path(architecture)
        self._initial = self._load_tensors() if self._path.exists() else self._create_tensors()
        self.parameters, self.buffers = (
            TensorLayout({name: array.shape for name, array in self._initial[group].items()})
            for group in Weights._fields
        )

    def get_initial_weights(self) -> Weights:
        return self.from_groups(self._initial)

    @cached_property
    def template_groups(self) -> TensorGroups:
        """Tensors with the names, shapes and types that a message with weights must have."""
        return self.to_groups(self.get_initial_weights())

    def to_groups(self, weights: Weights) -> TensorGroups:
        return {
            "parameters": self.parameters.unflatten(weights.parameters),
            "buffers": self.buffers.unflatten(weights.buffers),
        }

    def from_groups(self, groups: TensorGroups) -> Weights:
        return Weights(
            self.parameters.flatten(groups["parameters"]), self.buffers.flatten(groups["buffers"])
        )

    def to_model_file_groups(self, weights: Weights) -> TensorGroups:
        """Return `weights` as a state_dict with torch's dtypes, together with the ONNX graph."""
        groups, initial = self.to_groups(weights), self._initial["buffers"]
        groups["buffers"] = {n: a.astype(initial[n].dtype) for n, a in groups["buffers"].items()}
        return groups | {"graph": {"onnx": np.frombuffer(self.onnx_graph, np.uint8)}}

    def compute_logits(self, weights: Weights, x: Array) -> Array:
        """Return the logits that a model file with `weights` would give for the rows of `x`."""
        groups = self.to_groups(weights)
        tensors = groups["parameters"] | groups["buffers"]
        return self._loaded_graph.compute_logits(x.astype("f4", copy=False), tensors)

    @cached_property
    def onnx_graph(self) -> bytes:
        from fedids_common.training.export import export_onnx

        return export_onnx(self._network, self.architecture.input_width)

    def install(self) -> Path:
        assert self._seed == _DEFAULT_SEED, "the installed weights are those of the default seed"
        order = {group: list(tensors) for group, tensors in self._initial.items()}
        groups = self.to_model_file_groups(self.get_initial_weights())
        write_atomically(self._path, _FORMAT.pack({"order": order}, groups))
        return self._path

    def _load_tensors(self) -> TensorGroups:
        header, groups = _FORMAT.unpack(self._path.read_bytes(), self._path)
        self.onnx_graph, order = groups["graph"]["onnx"].tobytes(), header["order"]
        tensors = {group: {name: groups[group][name] for name in order[group]} for group in order}
        if self._seed != _DEFAULT_SEED:
            tensors["parameters"] |= _sample_linear_layers(tensors["parameters"], self._seed)
        return tensors

    def _create_tensors(self) -> TensorGroups:
        return {
            "parameters": {n: t.detach().numpy() for n, t in self._network.named_parameters()},
            "buffers": {n: t.numpy() for n, t in self._network.named_buffers()},
        }

    @cached_property
    def _network(self) -> nn.Module:
        import torch

        from fedids_common.training.custom import validate_network
        from fedids_common.training.networks import build_network

        with seed_torch(self._seed), torch.device("meta"):  # which allocates no memory
            size = sum(map(torch.numel, build_network(self.architecture).state_dict().values()))
        if size > MAX_PARAMETERS:
            cause = f"The network has {size:,} parameters, over the limit of {MAX_PARAMETERS:,}"
            raise FedidsError(cause, "choose smaller hidden layers.")
        with seed_torch(self._seed):
            network = build_network(self.architecture).eval()
            if self.architecture.is_plugin:
                validate_network(network, self.architecture)
        return network

    @cached_property
    def _loaded_graph(self) -> OnnxGraph:
        return OnnxGraph(self.onnx_graph, self._initial["parameters"] | self._initial["buffers"])


def _sample_linear_layers(parameters: Tensors, seed: int) -> Tensors:
    """Return the weights and biases that torch gives each nn.Linear under `seed`, without torch."""
    rng, sampled = np.random.RandomState(seed % 2**32), {}  # torch's Mersenne Twister
    for name, array in parameters.items():
        if (weight := parameters[f"{name.rpartition('.')[0]}.weight"]).ndim == 2:
            bound = np.float32(1 / math.sqrt(weight.shape[1]))
            uniform = rng.randint(2**24, size=array.shape, dtype=np.uint32) / 2**24
            sampled[name] = (uniform * (2 * bound) - bound).astype(np.float32)
    return sampled
