"""Two interpretations of the paper's eleven raw features. Both include addresses."""

import numpy as np
import polars as pl

from fedids_common.features.base import FeatureExtractor
from fedids_flows.operations import FlowGapTracker

type _Features = dict[str, tuple[pl.Expr, float]]  # each expression, and its maximum magnitude
_ENDS = {"source": "orig", "destination": "resp"}
_IPV4 = pl.all_horizontal(pl.col("id.orig_h", "id.resp_h").str.contains(r"^\d+(\.\d+){3}$"))
_COUNTS = ("orig_bytes", "resp_bytes", "orig_ip_bytes", "resp_ip_bytes", "orig_pkts", "resp_pkts")


def _parse_octet(side: str, index: int) -> pl.Expr:
    octets = pl.col(f"id.{side}_h").str.split_exact(".", 3)
    return octets.struct[index].cast(pl.Float64, strict=False)


def _parse_address(side: str) -> pl.Expr:
    return pl.sum_horizontal(_parse_octet(side, index) * 256 ** (3 - index) for index in range(4))


def _make_extractor(columns: tuple[str, ...], features: _Features) -> FeatureExtractor:
    expressions = {
        name: value.cast(pl.Float64).fill_null(0).clip(-limit, limit)
        for name, (value, limit) in features.items()
    }
    return FeatureExtractor(
        required_columns=("id.orig_h", "id.resp_h", "id.orig_p", "id.resp_p", *columns),
        names=tuple(expressions),
        limits=np.array([limit for _, limit in features.values()], np.float64),
        extract=lambda flows: FlowGapTracker()(flows).select(**expressions).to_numpy(),
        row_filter=_IPV4,
    )


_PORTS = {f"{end} port": (pl.col(f"id.{side}_p"), 65535) for end, side in _ENDS.items()}

# The paper min-max scales the gap and then standardises it, which equals standardising alone.
PAPER = _make_extractor(
    ("ts",),
    {
        **{
            f"{end} address octet {index + 1}": (_parse_octet(side, index), 255)
            for end, side in _ENDS.items()
            for index in range(4)
        },
        **_PORTS,
        "time since the previous flow": (pl.col("flow_gap"), 1e10),
    },
)
PAPER_CODE = _make_extractor(
    ("duration", *_COUNTS),
    {
        **_PORTS,
        **{f"{end} address": (_parse_address(side), 2**32) for end, side in _ENDS.items()},
        "duration": (pl.col("duration"), 1e10),
        **{name: (pl.col(name), 1e15) for name in _COUNTS},
    },
)
