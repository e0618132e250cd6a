"""Two interpretations of the paper's encoding, which maps a row to a protein's properties."""

from collections.abc import Callable

import numpy as np
import polars as pl

from fedids_common.features.base import Stage
from fedids_common.features.paper.protein import compute_properties, get_property_limits
from fedids_common.tensors import Array, Tensors

_CHUNK_ROWS = 8192  # so that the intermediate arrays stay in the CPU cache
_MAX_NUMBER_LENGTH = 24  # characters
_MAX_CAST_VALUE = 2**53 / 5**6  # above this, a cast to Decimal gives even integers spurious digits


class Amino(Stage):
    """An encoding that scales each feature's training range to 0..19, which is one residue."""

    def summarize(self, x: Array) -> Tensors:
        return {"low": x.min(0).astype(np.float64), "high": x.max(0).astype(np.float64)}

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        low, high, bound = summary["low"], summary["high"], limits * (1 + 1e-6)
        return bool(((-bound <= low) & (low <= high) & (high <= bound)).all())

    def merge(self, first: Tensors, second: Tensors) -> Tensors:
        low = np.minimum(first["low"], second["low"])
        return {"low": low, "high": np.maximum(first["high"], second["high"])}

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        low, high = total["low"], total["high"]
        return {"low": low, "span": np.where(high > low, high - low, 1.0)}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        def to_residues(rows: Array) -> tuple[Array, Array]:
            digits = np.rint((rows - fitted["low"]) / fitted["span"] * 19).clip(0, 19)
            return digits.ravel(), np.full(len(rows), rows.shape[1])

        return _encode_rows(x, to_residues)

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return get_property_limits(len(limits))


class AminoAscii(Stage):
    """An encoding that formats each value as text, and maps each ASCII code to two residues."""

    def summarize(self, x: Array) -> Tensors:
        return {}

    def is_plausible(self, summary: Tensors, row_count: int, limits: Array) -> bool:
        return True

    def finalize(self, total: Tensors, row_count: int) -> Tensors:
        return {}

    def apply(self, x: Array, fitted: Tensors) -> Array:
        return _encode_rows(x, _to_ascii_residues)

    def get_output_limits(self, limits: Array, fitted: Tensors) -> Array:
        return get_property_limits(2 * _MAX_NUMBER_LENGTH * len(limits))


def _to_ascii_residues(rows: Array) -> tuple[Array, Array]:
    # The text has Zeek's six decimals, without trailing zeros: 80, 0.25, -3.000001.
    values, dtype = pl.Series(rows.ravel(), dtype=pl.Float64), pl.Decimal(38, 6)
    decimals = values.cast(dtype).cast(pl.String)  # stored models depend on this cast's rounding
    if len(large := (values.abs() > _MAX_CAST_VALUE).arg_true()):
        decimals.scatter(large, values[large].cast(pl.String).cast(dtype).cast(pl.String))
    text = decimals.str.strip_chars_end("0").str.strip_suffix(".")
    codes = np.frombuffer(text.str.join().item().encode(), np.uint8)
    characters = text.str.len_bytes().to_numpy().reshape(rows.shape).sum(1, np.int64)
    return np.stack(np.divmod(codes, 20), axis=1).ravel(), 2 * characters


def _encode_rows(x: Array, to_residues: Callable[[Array], tuple[Array, Array]]) -> Array:
    chunks = (to_residues(x[i : i + _CHUNK_ROWS]) for i in range(0, len(x), _CHUNK_ROWS))
    return np.concatenate([np.empty((0, 10)), *(compute_properties(*chunk) for chunk in chunks)])
