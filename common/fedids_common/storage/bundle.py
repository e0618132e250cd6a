"""The container format of model files, checkpoints and a client's state.

It is a safetensors file. Besides the `group/name` tensors it has two byte tensors: `header`,
which is JSON, and `sha256`, the checksum of all other tensors.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fedids_base.errors import FedidsError
from fedids_common.storage.versions import check_format_version
from fedids_common.tensors import TensorGroups, Tensors

MAX_BYTES = 64 * 2**20


class CorruptBundleError(FedidsError):
    def __init__(self, source: object, kind: str) -> None:
        cause = f"{source} is damaged, or is not a fedids {kind}"
        super().__init__(cause, "check the path or restore it.")


@dataclass(frozen=True)
class BundleFormat:
    kind: str
    version: int

    def pack(self, header: dict[str, Any], groups: TensorGroups) -> bytes:
        header = {"format": self.kind, "version": self.version, "groups": list(groups)} | header
        tensors = {
            f"{g}/{n}": np.asarray(a, order="C") for g in groups for n, a in groups[g].items()
        }
        tensors["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        tensors["sha256"] = np.frombuffer(_hash_tensors(tensors), np.uint8)
        return safetensors.numpy.save(tensors)

    def unpack(self, content: bytes, source: object) -> tuple[dict[str, Any], TensorGroups]:
        """Return the header and tensors in `content`, which `source` names in errors."""
        try:
            tensors = safetensors.numpy.load(content)
            if tensors.pop("sha256").tobytes() != _hash_tensors(tensors):
                raise CorruptBundleError(source, self.kind)
            header = json.loads(tensors.pop("header").tobytes())
            if header["format"] != self.kind:
                raise CorruptBundleError(source, self.kind)
            check_format_version(source, header["version"], self.version)
            groups: TensorGroups = {group: {} for group in header["groups"]}
            for key in sorted(tensors):
                group, name = key.split("/", 1)
                groups[group][name] = tensors[key]
        except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise CorruptBundleError(source, self.kind) from error
        return header, groups


def _hash_tensors(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.digest()
