"""A site's training rows: its own conversations, and generated ones of both classes.

The ranges are broad on purpose, since no real controller is known at most sites.
"""

import numpy as np
import polars as pl
from polars import col

from fedids_common.features.conversation import (
    FEATURES,
    HIDDEN_NAMES,
    SCORED_COUNTS,
    SIZES,
    WINDOW_SIZE,
    compute_features,
)
from fedids_common.tensors import Array
from fedids_flows.schema import BENIGN, MALICIOUS

REAL_SHARES = {BENIGN: 0.85, MALICIOUS: 0.2}  # the most of each class's rows that are real
MAX_CONVERSATION_SHARE = 0.05  # of a class's rows, so that a few never stand for all
MISSED_LOOKUP_SHARE = 0.1  # of healthy named rows, which are shown as unnamed
NAMED_CALLBACK_SHARE = 0.05
COMMON_SHARES = {BENIGN: 0.1, MALICIOUS: 0.001}  # of the rows, which are shown as in the sightings
_HIDDEN_DNS = {"sends_dns": 0, "lookups": 0, "first_lookup": 0}


def build_training_rows(
    examples: pl.DataFrame, row_count: int, rng: np.random.Generator
) -> pl.DataFrame:
    """Return `row_count` rows of FEATURES and `label`, from `examples` that may be empty."""
    healthy, infected = examples.filter(~col("is_infected")), examples.filter("is_infected")
    half = row_count // 2
    parts = []
    for label, real in (BENIGN, healthy), (MALICIOUS, infected):
        share = MAX_CONVERSATION_SHARE * real["conversation"].n_unique()
        real_count = int(half * min(share, REAL_SHARES[label]))
        generated = generate_conversations(half - real_count, label == MALICIOUS, rng)
        rows = pl.concat(
            [_sample_rows(real, real_count, rng), _copy_source_columns(generated, healthy, rng)]
        )
        # Half of the real sightings are hidden, so that those rows also inform sites without any.
        is_common = rng.random(half) < np.where(rows["common"], 0.5, COMMON_SHARES[label])
        rows = rows.with_columns(common=is_common.astype(np.float32))
        if label == BENIGN:  # the look-up may have preceded the log, or been encrypted
            missed_share = np.where(is_common, 0.7, MISSED_LOOKUP_SHARE)  # a hard-coded address
            is_missed = pl.Series(rng.random(half) < missed_share) & (col("named") == 1)
            rows = _set_values(rows, is_missed, named=0, unnamed=1, lookups=0, first_lookup=0)
        parts.append(rows.with_columns(label=pl.lit(label)))
    return _drop_inputs(pl.concat(parts), rng)


def generate_conversations(count: int, is_callback: bool, rng: np.random.Generator) -> pl.DataFrame:
    """Simulate `count` programs that call a controller or, unless `is_callback`, their vendor.

    Both kinds come from the same code, so that its artefacts say nothing about the class.
    """

    def sample_flags(probability: float | Array, width: int = 1) -> Array:
        return np.asarray(rng.random((count, width)) < probability)

    def sample_log_uniform(low: float, high: float) -> Array:
        return np.exp(rng.uniform(np.log(low), np.log(high), (count, 1)))

    def add_noise(values: Array, spread: Array) -> Array:
        return np.asarray(values * np.exp(spread * rng.standard_normal((count, WINDOW_SIZE))))

    is_failing = sample_flags(0.4 if is_callback else 0.15)
    failed = sample_flags(
        np.where(is_failing, np.where(sample_flags(0.6), 1, rng.random((count, 1))), 0.01),
        WINDOW_SIZE,
    )
    # Malware randomises its period on purpose, whereas a vendor's calls often follow events.
    shares = {"timer": 0.25, "sleep": 0.3, "random": 0.45, "events": 0}
    if not is_callback:
        shares = {"timer": 0.45, "sleep": 0.12, "random": 0.03, "events": 0.4}
    schedule = rng.choice(list(shares), (count, 1), p=list(shares.values()))
    vendor_period = np.select(
        [schedule == "events", is_failing],
        [sample_log_uniform(0.3, 3600), sample_log_uniform(5, 600)],
        sample_log_uniform(20, 7200),
    )
    period = sample_log_uniform(0.5, 1800) if is_callback else vendor_period
    unit, is_timer = np.where(period > 55, 30, 5), (schedule == "timer") & (period > 2)
    period = np.where(is_timer, unit * np.ceil(period / unit), period)
    jitter = np.select(
        [is_timer, schedule == "random"],
        [sample_log_uniform(1e-4, 0.01), rng.uniform(0.05, 0.6, (count, 1))],
        sample_log_uniform(1e-3, 0.1),
    )
    gap = period * (1 + jitter * rng.uniform(-1, 1, (count, WINDOW_SIZE)))
    gap = add_noise(gap, (schedule == "events") * rng.uniform(0.5, 2, (count, 1)))
    # A flow meter may log each retry of a call, and a program may try other peers in between.
    retries = np.where(
        failed & sample_flags(0.5), np.arange(WINDOW_SIZE) % rng.integers(2, 7, (count, 1)), 0
    )
    gap = np.where(
        retries > 0, sample_log_uniform(0.3, 9) * np.where(sample_flags(0.5), retries, 1), gap
    )
    gap = np.where(
        sample_flags(0.25 * sample_flags(0.4), WINDOW_SIZE), add_noise(gap, np.array(1.5)), gap
    )
    duration = add_noise(
        np.minimum(sample_log_uniform(0.02, 300), period), sample_log_uniform(0.005, 1)
    )
    sent, received = (
        add_noise(sample_log_uniform(20, high), sample_flags(0.5) * sample_log_uniform(0.005, 1))
        for high in (20_000, 200_000)
    )
    is_udp = sample_flags(0.1 if is_callback else 0.2)
    is_web = sample_flags(np.where(is_udp, 0.2, 0.6 if is_callback else 0.85))
    is_standard = is_web | sample_flags(np.where(is_udp, 0.4, 0.2 if is_callback else 0.6))
    is_relay = is_udp & ~is_standard  # as for video, whose address the vendor's server hands out
    is_named = sample_flags(NAMED_CALLBACK_SHARE if is_callback else 1 - 0.8 * is_relay)
    is_busy = sample_flags(0.4)  # a computer, whose other programs send DNS queries too
    lookup_rate = np.where(is_busy, rng.random((count, 1)), 0.02)
    lookup_rate = np.maximum(lookup_rate, is_named * np.where(sample_flags(0.5), 1, period / 3600))
    lookup = sample_flags(lookup_rate, WINDOW_SIZE)
    windows = np.stack([gap, duration, sent, received, failed, lookup], 2)
    call_count = rng.choice([*SCORED_COUNTS, WINDOW_SIZE, WINDOW_SIZE], (count, 1))
    windows[np.arange(WINDOW_SIZE) >= call_count] = np.nan
    context = {
        "udp": is_udp,
        "web_port": is_web,
        "standard_port": is_standard,
        "named": is_named,
        "unnamed": ~is_named,
        "sends_dns": sample_flags(1),
        "peer_count": np.log(
            np.where(
                is_busy,
                sample_log_uniform(5, 300 if is_callback else 3000),
                sample_log_uniform(1, 20),
            ).round()
        ),
        # A name may be cached, and malware often starts together with programs that query DNS.
        "first_lookup": lookup[:, :1] | sample_flags(np.where(is_named, 0.75, 0.3)),
    }
    frame = pl.DataFrame({name: values[:, 0] for name, values in context.items()})
    return compute_features(windows, frame)[FEATURES]


def _sample_rows(examples: pl.DataFrame, count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Draw `count` of `examples` with replacement, giving each conversation the same weight."""
    if not count:
        return examples[FEATURES].clear()
    weights = examples.select(1 / pl.len().over("conversation")).to_series().to_numpy()
    return examples[FEATURES][rng.choice(len(examples), count, p=weights / weights.sum())]


def _copy_source_columns(
    rows: pl.DataFrame, real: pl.DataFrame, rng: np.random.Generator
) -> pl.DataFrame:
    """Hide in `rows` what the `real` rows lack, and give half of them real sizes too."""
    if (real := real.filter(col("failures") < 1)).is_empty():
        return rows
    donors, is_copied = _sample_rows(real, len(rows), rng), pl.Series(rng.random(len(rows)) < 0.5)
    sizes = {}
    for name in SIZES:
        is_missing = donors[name.removesuffix("_spread")] == 0
        sizes[name] = (
            pl.when(is_copied | is_missing, col("failures") < 1).then(donors[name]).otherwise(name)
        )
    rows = _set_values(rows, donors["named"] + donors["unnamed"] == 0, **HIDDEN_NAMES)
    return _set_values(rows, donors["sends_dns"] == 0, **_HIDDEN_DNS).with_columns(**sizes)


def _drop_inputs(rows: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Hide in random `rows` of both classes what some sources do not log."""
    names, dns, *sizes = (rng.random(len(rows)) < p for p in (0.5, 0.25, 0.1, 0.2, 0.2))
    rows = _set_values(rows, pl.Series(names), **HIDDEN_NAMES)
    rows = _set_values(rows, pl.Series(dns), **_HIDDEN_DNS)
    for name, is_hidden in zip(SIZES[::2], sizes, strict=True):
        rows = _set_values(rows, pl.Series(is_hidden), **{name: 0, f"{name}_spread": 0})
    return rows


def _set_values(rows: pl.DataFrame, mask: pl.Series | pl.Expr, **values: float) -> pl.DataFrame:
    return rows.with_columns(**{n: pl.when(mask).then(v).otherwise(n) for n, v in values.items()})
