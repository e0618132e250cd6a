"""Quantization of a delta to one signed byte a parameter, with error feedback (Seide et al., 2014).

The error of rounding or top-k stays at the site as a residual, which is added to its next delta.
Both modes use the same dense encoding, because Zstandard removes nearly all of top-k's zeros.
"""

import math
from typing import NamedTuple

import numpy as np

from fedids_common.tensors import Array, TensorGroups, Tensors, compute_l2_norm
from fedids_common.updates.update import RoundContext, clip_by_norm

_LEVELS = 127


class CompressedDelta(NamedTuple):
    groups: TensorGroups  # sent instead of the parameters
    residual: Array


def compress_delta(weights: Array, context: RoundContext, residual: Array | int) -> CompressedDelta:
    local = context.plan.local
    # The clipped part is discarded, so the new residual also stays within `max_norm`.
    delta = clip_by_norm(weights - context.parameters + residual, context.max_norm)
    step = float(np.abs(delta).max()) / _LEVELS
    codes = np.rint(delta / step) if step else np.zeros_like(delta)
    if local.compression == "top-k":
        largest_first = np.argsort(-np.abs(delta), kind="stable")
        codes[largest_first[math.ceil(local.top_share * len(codes)) :]] = 0
    if code_norm := compute_l2_norm(codes):  # rounding up can exceed `max_norm`
        step = min(step, 0.999 * context.max_norm / code_norm)
    groups = _to_groups(codes, step)
    return CompressedDelta(groups, delta - groups["codes"]["move"] * groups["step"]["move"])


def create_template(size: int) -> TensorGroups:
    return _to_groups(np.zeros(size), 0)


def decompress_parameters(vectors: Tensors, context: RoundContext) -> Array:
    with np.errstate(over="ignore"):  # an infinite delta fails the norm check
        return np.asarray(context.parameters + vectors["codes"] * vectors["step"])


def _to_groups(codes: Array, step: float) -> TensorGroups:
    return {"codes": {"move": codes.astype(np.int8)}, "step": {"move": np.full(1, step, "f4")}}
