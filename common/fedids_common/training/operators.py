"""Converters from torch functions to the ONNX operators that `model.graph_validation` allows.

A converter takes `op`, which adds a node and returns its output name, and then the arguments of the
torch function. It raises TypeError for arguments that it does not support.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

type Op = Callable[..., Any]
_SLICE_END = 2**62


def _require_support(supported: object) -> None:
    if not supported:
        raise TypeError


def _to_scalar(value: int | Sequence[int]) -> int:
    return value if isinstance(value, int) else value[0]


def _to_list(values: tuple[Any, ...]) -> list[int]:
    """Return the integers of either call form, `f(1, 2)` or `f((1, 2))`."""
    return list(values if isinstance(values[0], int) else values[0])


def _convert_unary(operator: str, op: Op, x: Tensor, inplace: bool = False) -> Any:
    return op(operator, x)


def _convert_binary(operator: str, op: Op, *operands: Tensor | float) -> Any:
    return op(operator, *(x if isinstance(x, Tensor) else float(x) for x in operands))


def _convert_linear(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.dim() == 2:
        return op("Gemm", x, weight, bias, transB=1)
    product = op("MatMul", x, op("Transpose", weight))
    return product if bias is None else op("Add", product, bias)


def _convert_layer_norm(op: Op, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    scale = 1.0 if weight is None else weight
    return op("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=eps)


def _convert_batch_norm(
    op: Op, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, **options: Any
) -> Any:
    _require_support(not options["training"] and weight is not None)
    return op("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def _convert_dropout(
    op: Op, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    _require_support(not training)
    return op("Identity", x)


def _convert_conv(
    op: Op,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    options = {
        "strides": [_to_scalar(stride)],
        "dilations": [_to_scalar(dilation)],
        "group": groups,
    }
    if isinstance(padding, str):
        total = _to_scalar(dilation) * (weight.shape[2] - 1) * (padding == "same")
    else:
        total = 2 * _to_scalar(padding)
    return op("Conv", x, weight, bias, pads=[total // 2, total - total // 2], **options)


def _make_window(size: Any, stride: Any, padding: Any) -> dict[str, list[int]]:
    size, stride, padding = map(_to_scalar, (size, stride or size, padding))
    return {"kernel_shape": [size], "strides": [stride], "pads": [padding] * 2}


def _convert_max_pool(
    op: Op,
    x: Tensor,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **options: Any,
) -> Any:
    _require_support(not any(options.values()))
    return op("MaxPool", x, dilations=[_to_scalar(dilation)], **_make_window(size, stride, padding))


def _convert_avg_pool(
    op: Op,
    x: Tensor,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    _require_support(not ceil_mode)
    window = _make_window(size, stride, padding)
    return op("AveragePool", x, count_include_pad=int(count_include_pad), **window)


def _convert_adaptive_pool(
    operator: str, op: Op, x: Tensor, size: Any, return_indices: bool = False
) -> Any:
    _require_support(x.shape[-1] % _to_scalar(size) == 0 and not return_indices)
    return op(operator, x, **_make_window(x.shape[-1] // _to_scalar(size), None, 0))


def _convert_reduce(operator: str, op: Op, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    return op(operator, x, _to_list((dim,)), keepdims=int(keepdim))


def _convert_softmax(
    operator: str, op: Op, x: Tensor, dim: int, _stacklevel: int = 0, dtype: None = None
) -> Any:
    _require_support(dim is not None)
    return op(operator, x, axis=dim)


def _convert_reshape(name: str, op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    row_count, *shape = getattr(x, name)(*args, **kwargs).shape
    _require_support(row_count == len(x))
    return op("Reshape", x, [0, *shape])  # 0 copies the row count from the input


def _convert_squeeze(op: Op, x: Tensor, dim: int | None = None) -> Any:
    axes = [axis for axis in (range(x.dim()) if dim is None else [dim]) if x.shape[axis] == 1]
    return op("Squeeze", x, axes) if axes else op("Identity", x)


def _convert_permute(op: Op, x: Tensor, *dims: Any) -> Any:
    return op("Transpose", x, perm=[axis % x.dim() for axis in _to_list(dims)])


def _convert_transpose(op: Op, x: Tensor, dim0: int, dim1: int) -> Any:
    order = list(range(x.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _convert_permute(op, x, order)


def _convert_index(op: Op, x: Tensor, index: Any) -> Any:
    parts, axis, result = index if isinstance(index, tuple) else (index,), 0, op("Identity", x)
    for part in parts:
        if part is ...:
            axis += x.dim() - sum(other is not None and other is not ... for other in parts)
        elif part is None:
            result, axis = op("Unsqueeze", result, [axis]), axis + 1
        elif isinstance(part, slice):
            if part != slice(None):
                ends = [part.start or 0], [_SLICE_END if part.stop is None else part.stop]
                result = op("Slice", result, *ends, [axis], [part.step or 1])
            axis += 1
        else:
            _require_support(type(part) is int)
            result = op("Gather", result, part, axis=axis)
    return result


def _convert_chunk(op: Op, x: Tensor, chunks: int, dim: int = 0) -> Any:
    size = -(-x.shape[dim] // chunks)
    return tuple(op("Slice", x, [i], [i + size], [dim]) for i in range(0, x.shape[dim], size))


def _convert_rnn(
    operator: str,
    gates: Sequence[int],  # torch's gate indices, in ONNX's order
    op: Op,
    x: Tensor,
    initial_state: Any,
    weights: Sequence[Tensor],
    has_bias: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    states = [initial_state] if isinstance(initial_state, Tensor) else initial_state
    direction_count, stride, size = 1 + bidirectional, 4 if has_bias else 2, weights[1].shape[1]
    _require_support(len(weights) == layer_count * direction_count * stride)
    _require_support(not any(map(torch.any, states)))

    def stack_weights(layer: int, *offsets: int) -> Any:
        def convert_cell(direction: int) -> Any:
            cell = [weights[(layer * direction_count + direction) * stride + i] for i in offsets]
            parts = [op("Slice", w, [g * size], [(g + 1) * size], [0]) for w in cell for g in gates]
            return op("Unsqueeze", op("Concat", *parts, axis=0), [0])

        return op("Concat", *map(convert_cell, range(direction_count)), axis=0)

    options = {"hidden_size": size, "direction": "bidirectional" if bidirectional else "forward"}
    options |= {"linear_before_reset": 1} if operator == "GRU" else {}
    y, final_states = op("Transpose", x, perm=[1, 0, 2]) if batch_first else x, []
    for layer in range(layer_count):
        matrices = stack_weights(layer, 0), stack_weights(layer, 1)
        bias = stack_weights(layer, 2, 3) if has_bias else None
        y, *final_state = op(operator, y, *matrices, bias, outputs=1 + len(states), **options)
        y = op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, direction_count * size])
        final_states.append(final_state)
    y = op("Transpose", y, perm=[1, 0, 2]) if batch_first else y
    return y, *(op("Concat", *layers, axis=0) for layers in zip(*final_states, strict=True))


_UNARY = "Relu Selu Tanh Sigmoid Mish Neg Abs Exp Log Sqrt Sin Cos"
_BINARY, _RESHAPES = "Add Sub Mul Div Pow", ("view", "reshape", "flatten", "unflatten")
CONVERTERS: dict[str, Callable[..., Any]] = {
    **{name.lower(): partial(_convert_unary, name) for name in _UNARY.split()},
    **{name: partial(_convert_unary, "Identity") for name in ("contiguous", "clone", "float")},
    **{name.lower(): partial(_convert_binary, name) for name in _BINARY.split()},
    **{name: partial(_convert_reshape, name) for name in _RESHAPES},
    "rsub": lambda op, x, other: _convert_binary("Sub", op, other, x),
    "rdiv": lambda op, x, other: _convert_binary("Div", op, other, x),
    "matmul": partial(_convert_binary, "MatMul"),
    "gelu": lambda op, x, approximate="none": op("Gelu", x, approximate=approximate),
    "silu": lambda op, x, inplace=False: op("Mul", x, op("Sigmoid", x)),
    "elu": lambda op, x, alpha=1, inplace=False: op("Elu", x, alpha=float(alpha)),
    "leaky_relu": lambda op, x, negative_slope=0.01, inplace=False: op(
        "LeakyRelu", x, alpha=float(negative_slope)
    ),
    "softplus": lambda op, x, beta=1, threshold=20: op(
        "Div", op("Softplus", op("Mul", x, float(beta))), float(beta)
    ),
    "softmax": partial(_convert_softmax, "Softmax"),
    "log_softmax": partial(_convert_softmax, "LogSoftmax"),
    "linear": _convert_linear,
    "layer_norm": _convert_layer_norm,
    "batch_norm": _convert_batch_norm,
    "dropout": _convert_dropout,
    "dropout1d": _convert_dropout,
    "conv1d": _convert_conv,
    "max_pool1d": _convert_max_pool,
    "avg_pool1d": _convert_avg_pool,
    "adaptive_max_pool1d": partial(_convert_adaptive_pool, "MaxPool"),
    "adaptive_avg_pool1d": partial(_convert_adaptive_pool, "AveragePool"),
    "gru": partial(_convert_rnn, "GRU", (1, 0, 2)),
    "lstm": partial(_convert_rnn, "LSTM", (0, 3, 1, 2)),
    "mean": partial(_convert_reduce, "ReduceMean"),
    "sum": partial(_convert_reduce, "ReduceSum"),
    "amax": partial(_convert_reduce, "ReduceMax"),
    "squeeze": _convert_squeeze,
    "unsqueeze": lambda op, x, dim: op("Unsqueeze", x, [dim]),
    "permute": _convert_permute,
    "transpose": _convert_transpose,
    "getitem": _convert_index,
    "chunk": _convert_chunk,
    "cat": lambda op, tensors, dim=0: op("Concat", *tensors, axis=dim),
}
