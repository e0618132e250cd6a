"""ONNX export, by recording the torch functions that one forward pass calls.

torch.onnx.export takes seconds to start, and for GRU, LSTM and Softplus it emits operators that
`model.graph_validation` rejects. A torch.fx trace patches every module in the process, which would
disturb a thread that is training, whereas a TorchFunctionMode affects only its own thread.
"""

from collections.abc import Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedids_base.errors import FedidsError
from fedids_common.training.operators import CONVERTERS

_DATA_DEPENDENT = ("bool", "int", "index", "item", "tolist", "numpy", "setitem")


class UnsupportedOperationError(FedidsError):
    def __init__(self, name: str) -> None:
        super().__init__(f"A model file cannot hold the network's {name}", "use another layer.")


class _GraphRecorder(TorchFunctionMode):
    """A mode that emits ONNX nodes. An unsupported function fails only if the logits need it."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.nodes: list[NodeProto] = []
        self._names: dict[Tensor, str | FedidsError] = {t: name for name, t in tensors.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        if name in _DATA_DEPENDENT:
            raise UnsupportedOperationError(f"reading or setting of a tensor's values ({name})")
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        if tensors := [value for value in results if isinstance(value, Tensor)]:
            try:
                output = CONVERTERS[name](self.add_node, *args, **kwargs)
            except UnsupportedOperationError as error:
                output = error
            except KeyError, TypeError:
                suffix = " with these arguments" if name in CONVERTERS else ""
                output = UnsupportedOperationError(name + suffix)
            names = output if isinstance(output, tuple) else [output] * len(tensors)
            self._names.update(zip(tensors, names, strict=True))
        return result

    def add_node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        input_names = [self.resolve_name(value) for value in inputs if value is not None]
        output_names = [f"/{len(self.nodes)}" + "'" * index for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return output_names if outputs > 1 else output_names[0]

    def resolve_name(self, value: Tensor | str | float | list[int]) -> str:
        if isinstance(value, Tensor):
            if value not in self._names:
                raise UnsupportedOperationError("tensor that is neither a parameter nor a buffer")
            if isinstance(name := self._names[value], FedidsError):
                raise name
            return name
        if isinstance(value, str):
            return value
        attribute = {int: "value_int", float: "value_float", list: "value_ints"}[type(value)]
        attributes: dict[str, Any] = {attribute: value}
        return str(self.add_node("Constant", **attributes))


def export_onnx(network: nn.Module, input_width: int) -> bytes:
    """Serialise `network` with its weights as graph inputs, so that a file stores them once."""
    features, weights = torch.zeros(7, input_width), network.state_dict(keep_vars=True)
    with torch.no_grad(), _GraphRecorder({"features": features} | weights) as recorder:
        logits = network(features)
    output_node = helper.make_node("Identity", [recorder.resolve_name(logits)], ["logits"])
    nodes = [*recorder.nodes, output_node]
    used_names = {name for node in nodes for name in node.input}
    shapes: dict[str, Sequence[int | str]] = {"features": ("rows", input_width)}
    shapes |= {name: tensor.shape for name, tensor in weights.items() if name in used_names}
    shapes |= {"logits": ("rows", logits.shape[1])}
    values = [helper.make_tensor_value_info(n, TensorProto.FLOAT, shapes[n]) for n in shapes]
    graph = helper.make_graph(nodes, "network", values[:-1], values[-1:])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    return bytes(model.SerializeToString())
