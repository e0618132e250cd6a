"""The features of a conversation, from its latest calls. Training and detection both use them.

No feature reads packet counts, `history` or `service`, which differ between flow meters.
"""

import numpy as np
import polars as pl
from polars import col

from fedids_common.features.base import FeatureExtractor
from fedids_common.tensors import Array

WINDOW_SIZE = 32  # calls
MIN_CALLS = 5
SCORED_COUNTS = (MIN_CALLS, 8, 12, 16, 24, WINDOW_SIZE)  # after which a conversation is scored
# The last axis of a window. `gap` is the time since the previous call's start, and `lookup`
# whether the device sent a DNS query just before. NaN means unknown.
CALL_FIELDS = ("gap", "duration", "sent", "received", "failed", "lookup")
# Calls are parallel or retries if their gap is under a quarter of the mean, within these limits.
BURST_SECONDS = (0.25, 1.5)
MIN_SECONDS = 90  # for which a conversation must have gone on at its usual period

# What the sensor knows besides the calls. At most one of `named` and `unnamed` is 1.
CONTEXT = ("udp", "web_port", "standard_port", "named", "unnamed", "sends_dns", "peer_count")
SIZES = tuple(f"{name}{suffix}" for name in CALL_FIELDS[1:4] for suffix in ("", "_spread"))
TIMING = ("call_count", "period", "period_spread", "period_range", "bursts", "round_period")
FEATURES = (*CONTEXT, *TIMING, *SIZES, "failures", "lookups", "first_lookup", "common")
# A site's examples. `device_hours` sums to the time for which its devices were watched.
EXAMPLE_SCHEMA = pl.Schema(
    dict.fromkeys(FEATURES, pl.Float32())
    | {"conversation": pl.UInt32(), "is_infected": pl.Boolean(), "device_hours": pl.Float64()}
)
MIN_THRESHOLDS = (0.9, 0.8)  # where a device's names are logged, and where they are not
_LIMIT = 4
_RANGES = {"peer_count": 6, "call_count": 3.5, "period": 7, "period_range": 2}  # usual maxima
_RANGES |= {"duration": 7, "sent": 10, "received": 10}
HIDDEN_NAMES = {"named": 0.0, "unnamed": 0.0}
# Retries of one connection, and the calls of one burst, show no more than a single call does.
_PAUSE_COUNT = ((1 - col("bursts")) * (col("call_count").exp() - 1)).round()
_SECONDS = (1 - col("bursts")) * col("total_calls") * col("period").exp()
HAS_ENOUGH_CALLS = (col("distinct_calls") >= MIN_CALLS) & (_PAUSE_COUNT >= MIN_CALLS - 1)
# An exact, very short period comes from polling, or from a burst with times in whole seconds.
_IS_POLLING = (col("period") < np.log(1.5)) & (col("period_spread") < 0.05)
HAS_ENOUGH_CALLS &= (_SECONDS >= MIN_SECONDS) & ~_IS_POLLING
IS_STEADY = col("period_spread") < 0.8


def compute_features(windows: Array, context: pl.DataFrame) -> pl.DataFrame:
    """Add the other FEATURES to `context`, which has CONTEXT and `first_lookup`.

    `windows` has the shape (conversations, WINDOW_SIZE, CALL_FIELDS), with the oldest call first
    and NaN after the last.
    """
    gap, duration, sent, received, failed, lookup = np.moveaxis(windows, 2, 0)
    call_count = np.isfinite(failed).sum(1)
    gap = np.diff(np.sort(gap.astype(float).cumsum(1)))  # calls are logged in order of their ends
    is_burst = gap < (np.nanmean(gap, 1, keepdims=True) / 4).clip(*BURST_SECONDS)
    pauses = np.log(np.where(is_burst, np.nan, gap))
    period, period_spread, period_range = _summarize_rows(pauses)
    is_irregular = np.isfinite(pauses).sum(1) < 3  # too few gaps to show a rhythm
    seconds = np.exp(period)
    timer_unit = np.where(seconds > 55, 30, 5)
    columns = {
        "call_count": np.log(call_count),
        "period": period,
        "period_spread": np.where(is_irregular, 1.5, period_spread),
        "period_range": np.where(is_irregular, 2, period_range),
        "bursts": is_burst.sum(1) / (call_count - 1),
        "round_period": abs(seconds - timer_unit * np.rint(seconds / timer_unit)) < seconds / 300,
        "failures": np.nansum(failed, 1) / call_count,
        "lookups": np.nansum(lookup, 1) / call_count,
        "common": np.zeros(len(windows)),  # until the caller looks the peer up in the sightings
    }
    for name, values in zip(SIZES[::2], (10 * duration, sent, received), strict=True):
        # A one-sided capture logs 0 for what it missed, and a failed call has no size of its own.
        known = np.where((values > 0) & (failed == 0), values, np.nan)
        columns[name], columns[f"{name}_spread"], _ = _summarize_rows(np.log1p(known))
    series = (pl.Series(n, np.nan_to_num(a), pl.Float32) for n, a in columns.items())
    return context.with_columns(*series, col(*CONTEXT, "first_lookup").cast(pl.Float32))


def _scale_features(rows: pl.DataFrame) -> Array:
    """Scale by constants, so that no site discloses or can distort a fitted statistic.

    The result is rounded, so that no summary of a repeated call gives its exact values.
    """
    ranges = np.array([_RANGES.get(name, 1.5 if "_spread" in name else 1) for name in FEATURES])
    x = rows[FEATURES].cast(pl.Float32).to_numpy()
    return np.asarray(np.rint(16 * (3 * x / ranges - 1.5)) / 16).clip(-_LIMIT, _LIMIT)


CONVERSATION = FeatureExtractor(FEATURES, FEATURES, np.full(len(FEATURES), _LIMIT), _scale_features)


def _summarize_rows(values: Array) -> tuple[Array, Array, Array]:
    """Return each row's median, and the roots of its median and 90th-percentile deviations."""
    rows, last = np.arange(len(values)), np.isfinite(values).sum(1).clip(1) - 1
    median = np.sort(values)[rows, last // 2]  # NaN sorts last
    deviations = np.sqrt(np.sort(abs(values - median[:, None])))
    return median, deviations[rows, (last + 1) // 2], deviations[rows, (last * 9 + 5) // 10]
