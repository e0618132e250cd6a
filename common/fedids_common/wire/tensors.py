"""Serialization of tensors to protobuf messages, and validation of received ones."""

from collections.abc import Iterable, Sequence
from compression import zstd
from itertools import starmap
from typing import Any

import numpy as np

from fedids_common.tensors import Array, InvalidMessageError, TensorGroups, TensorLayout, Tensors
from fedids_proto.v1 import federation_pb2 as pb

_DTYPES: dict[pb.Tensor.Type.ValueType, np.dtype[Any]] = {
    pb.Tensor.FLOAT32: np.dtype("<f4"),
    pb.Tensor.FLOAT64: np.dtype("<f8"),
    pb.Tensor.INT8: np.dtype("i1"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
MAX_TENSORS = 1024
MAX_DIMENSIONS = 4
_ZSTD_OPTIONS = {zstd.DecompressionParameter.window_log_max.value: 23}


def serialize_groups(groups: TensorGroups) -> list[pb.Group]:
    def serialize_tensor(name: str, array: Array) -> pb.Tensor:
        code = _CODES[array.dtype]
        return pb.Tensor(name=name, shape=array.shape, type=code, data=array.tobytes())

    return [pb.Group(name=g, tensors=starmap(serialize_tensor, groups[g].items())) for g in groups]


def compress_tensors(messages: Iterable[pb.Group]) -> None:
    """Compress each tensor of `messages` losslessly and in place, if that makes it smaller."""
    for group in messages:
        for tensor in group.tensors:
            if len(frame := zstd.compress(tensor.data, 9)) < len(tensor.data):
                tensor.data, tensor.packed = frame, True


def deserialize_groups(messages: Iterable[pb.Group]) -> TensorGroups:
    groups: TensorGroups = {}
    count = 0
    for group in messages:
        count += 1 + len(group.tensors)
        if count > MAX_TENSORS:
            raise InvalidMessageError("malformed", f"it has over {MAX_TENSORS} tensors and groups")
        tensors = {tensor.name: _parse_tensor(tensor) for tensor in group.tensors}
        if group.name in groups or len(tensors) < len(group.tensors):
            raise InvalidMessageError("malformed", "it has a duplicate group or tensor name")
        groups[group.name] = tensors
    return groups


def _parse_tensor(tensor: pb.Tensor) -> Array:
    if (rank := len(tensor.shape)) > MAX_DIMENSIONS or tensor.type not in _DTYPES:
        raise InvalidMessageError("malformed", f"type {tensor.type} or rank {rank} is unsupported")
    try:
        return np.frombuffer(tensor.data, _DTYPES[tensor.type]).reshape(tensor.shape[:])
    except ValueError:
        detail = f"a tensor's {len(tensor.data)} bytes do not match its shape {tensor.shape[:]}"
        raise InvalidMessageError("malformed", detail) from None


def _decompress_tensor(tensor: pb.Tensor, expected_size: int) -> bytes:
    """Decompress at most `expected_size + 1` bytes, whatever size the frame declares."""
    if not tensor.packed:
        return tensor.data
    try:
        decompressor = zstd.ZstdDecompressor(options=_ZSTD_OPTIONS)
        return decompressor.decompress(tensor.data, expected_size + 1)
    except zstd.ZstdError:
        raise InvalidMessageError("malformed", "a tensor is not valid Zstandard data") from None


class TensorSchema:
    """A parser that accepts only finite tensors with the names, shapes and types of `template`."""

    def __init__(self, template: TensorGroups) -> None:
        self._layouts = {
            group: TensorLayout({name: array.shape for name, array in tensors.items()})
            for group, tensors in template.items()
        }
        self._specs = {
            group: [(n, list(a.shape), _CODES[a.dtype], a.nbytes) for n, a in tensors.items()]
            for group, tensors in template.items()
        }

    def parse_vectors(self, messages: Sequence[pb.Group]) -> Tensors:
        """Parse each group of `messages`, whose tensors must share a dtype, into a flat vector."""
        mismatch = InvalidMessageError("shape", "its tensor names, shapes or types are unexpected")
        if sorted(group.name for group in messages) != sorted(self._specs):
            raise mismatch
        vectors = {}
        for group in messages:
            if len(group.tensors) != len(specs := self._specs[group.name]):
                raise mismatch
            parts = [
                (tensor.name, tensor.shape[:], tensor.type, _decompress_tensor(tensor, size))
                for tensor, (*_, size) in zip(group.tensors, specs, strict=True)
            ]
            if [(name, shape, code, len(data)) for name, shape, code, data in parts] != specs:
                raise mismatch
            dtype = _DTYPES[parts[0][2] if parts else pb.Tensor.FLOAT32]
            vectors[group.name] = np.frombuffer(b"".join([part[3] for part in parts]), dtype)
        if not all(np.isfinite(vector).all() for vector in vectors.values()):
            raise InvalidMessageError("non_finite", "it contains NaN or infinity")
        return vectors

    def parse_groups(self, messages: Sequence[pb.Group]) -> TensorGroups:
        vectors = self.parse_vectors(messages)
        return {group: self._layouts[group].unflatten(vectors[group]) for group in vectors}
