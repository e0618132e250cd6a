"""Validation of an untrusted ONNX graph: an operator allowlist and a bound on its memory use."""

import math

import onnx
from onnx import AttributeProto, ModelProto, TensorProto, helper

from fedids_common.tensors import Tensors

# None of these loops, reads a file, or has an output size that depends on an input's values.
OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Exp", "Log", "Sqrt", "Sin", "Cos", "Pow"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Tanh", "Sigmoid", "Softplus", "Mish"),
    *("Softmax", "LogSoftmax", "BatchNormalization", "LayerNormalization"),
    *("Gemm", "MatMul", "Conv", "MaxPool", "AveragePool", "GRU", "LSTM"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "Identity", "Constant"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Slice", "Gather"),
}
MAX_VALUES = 2**23  # in the outputs of all the nodes, for one row
_MAX_NODES, _MAX_RANK, _MAX_ATTRIBUTE = 1024, 8, 4096
_SIMPLE_TYPES = AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING
_ROWS = "rows"


def validate_graph(model: ModelProto, weights: Tensors) -> int:
    """Return the number of values computed per row, or raise ValueError if it is unbounded.

    The input shapes that `model` declares are replaced in place by the shapes of `weights`.
    """
    graph = model.graph
    if model.functions or graph.initializer or graph.sparse_initializer:
        raise ValueError("it has functions or initializers")
    if len(graph.node) > _MAX_NODES:
        raise ValueError(f"it has {len(graph.node)} nodes, over the limit of {_MAX_NODES}")
    for node in graph.node:
        if node.op_type not in OPERATORS or node.domain or not all(node.output):
            raise ValueError(f"the operator {node.op_type!r} is not allowed")
        for attribute in node.attribute:
            if attribute.type not in _SIMPLE_TYPES or len(attribute.ints) > _MAX_RANK:
                raise ValueError(f"the attribute {attribute.name!r} embeds data")
            largest = max(map(abs, (attribute.i, *attribute.ints)))
            if node.op_type != "Constant" and largest > _MAX_ATTRIBUTE:
                raise ValueError(f"{attribute.name!r} is {largest}, over {_MAX_ATTRIBUTE}")
    features, *weight_inputs = graph.input
    width = features.type.tensor_type.shape.dim[1].dim_value
    features.CopyFrom(helper.make_tensor_value_info("features", TensorProto.FLOAT, (_ROWS, width)))
    for value in weight_inputs:
        shape = weights[value.name].shape
        value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
    del graph.value_info[:]
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")

    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    values = {info.name: info for info in (*inferred.value_info, *inferred.output, *inferred.input)}
    total = 0
    for node in graph.node:
        size = sum(math.prod(_get_row_shape(values[name])) for name in node.output)
        if node.op_type == "Conv":  # which copies a window of its input for each position
            filter_count, *window = _get_row_shape(values[node.input[1]])
            size += size // filter_count * math.prod(window)
        if node.op_type in ("GRU", "LSTM"):  # which compute every gate of every step at once
            size *= 5
        total += size
    if total > MAX_VALUES:
        raise ValueError(f"it computes {total:,} values per row, over the limit of {MAX_VALUES:,}")
    return max(total, 1)


def _get_row_shape(value: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of `value` for a batch of one row."""
    dims = value.type.tensor_type.shape.dim
    sizes = [1 if dim.dim_param == _ROWS else dim.dim_value for dim in dims]
    is_static = value.type.tensor_type.HasField("shape") and all(size > 0 for size in sizes)
    if not is_static or len(dims) > _MAX_RANK or sum(dim.dim_param == _ROWS for dim in dims) > 1:
        raise ValueError(f"the size per row of the tensor {value.name!r} is not fixed")
    return sizes
