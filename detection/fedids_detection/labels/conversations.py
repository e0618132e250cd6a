"""A site's examples for the conversation model, labelled by its findings and verdicts."""

from pathlib import Path

import polars as pl
from polars import col

from fedids_common.features.conversation import (
    EXAMPLE_SCHEMA,
    FEATURES,
    HAS_ENOUGH_CALLS,
    IS_STEADY,
    WINDOW_SIZE,
)
from fedids_detection.cases.model_report import count_device_days
from fedids_detection.intel.feed import IntelFeed
from fedids_detection.labels.pseudo_labels import HARMLESS, INFECTED, OPEN, get_rank
from fedids_detection.signals import SIGNALS_BY_NUMBER
from fedids_detection.state.call_windows import CallWindows
from fedids_detection.store import SensorStore
from fedids_flows.formats.frames import convert_dataframe
from fedids_flows.schema import BENIGN, MALICIOUS

MAX_CONVERSATION_EXAMPLES, MAX_EXAMPLES = 32, 100_000
MAX_STEADY_SHARE = 0.3  # of a nameless conversation's examples, for it to count as healthy
_IDENTITY = ("device", "id.orig_h", "peer", "port", "address")


class ExampleRecorder:
    """A bounded sample of the features that a sensor computes, which favours early windows."""

    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []

    def record_features(self, rows: pl.DataFrame) -> None:
        self._parts.append(rows["key", "total_calls", "distinct_calls", *_IDENTITY, *FEATURES])
        if sum(map(len, self._parts)) > 2 * MAX_EXAMPLES:
            self._parts = [self._sample_rows()]

    def build_examples(
        self, run_store: SensorStore, site_store: SensorStore | None, malicious: pl.DataFrame | None
    ) -> pl.DataFrame:
        """Label the sample by the findings in both stores, and by the logs' `malicious` flows."""
        if not self._parts:
            return pl.DataFrame(schema=EXAMPLE_SCHEMA)
        rows = _add_ranks(self._sample_rows(), site_store, run_store)
        if malicious is not None:
            keys = rows.join(malicious, malicious.columns, "semi")["key"]
            # Labels also cover floods and sampled logs, whose calls are not like a callback's.
            label = pl.when(IS_STEADY).then(INFECTED).otherwise(OPEN)
            is_malicious = col("key").is_in(keys.implode())
            rows = rows.with_columns(
                rank=pl.max_horizontal("rank", pl.when(is_malicious).then(label))
            )
        return _select_examples(rows, run_store, IntelFeed.load(site_store or run_store))

    def _sample_rows(self) -> pl.DataFrame:
        total = col("total_calls")
        # A multiplicative hash spreads the later windows over the conversation's life.
        priority = pl.when(total <= WINDOW_SIZE).then(total).otherwise(total * 40_503 % 65_521 + 33)
        rows = pl.concat(self._parts).sort(priority, *_IDENTITY, "total_calls")
        rows = rows.filter(pl.int_range(pl.len()).over("key") < MAX_CONVERSATION_EXAMPLES)
        return rows.head(MAX_EXAMPLES)


def read_stored_examples(state: Path) -> pl.DataFrame:
    """Return the examples in the sensor's own table, for a site whose logs cannot be reread."""
    with SensorStore(state) as store, store.snapshot():
        rows = _add_ranks(CallWindows(store).compute_stored_features(), store)
        return _select_examples(rows, store, IntelFeed.load(store))


def read_stored_flows(state: Path) -> pl.DataFrame:
    """Return the calls in that table as labelled flows, with the few columns that it keeps."""
    with SensorStore(state) as store, store.snapshot():
        calls = _add_ranks(CallWindows(store).list_stored_calls(), store)
    service = col("port").str.split_exact("/", 1).struct
    flows = calls.filter(col("rank").ne_missing(OPEN)).select(
        *("id.orig_h", "duration"),
        col("address").alias("id.resp_h"),
        service[1].cast(pl.Int64).alias("id.resp_p"),
        proto=service[0],
        ts="last_start",
        orig_bytes=col("sent").cast(pl.Int64),
        resp_bytes=col("received").cast(pl.Int64),
        label=pl.when(rank=INFECTED).then(pl.lit(MALICIOUS)).otherwise(pl.lit(BENIGN)),
    )
    return convert_dataframe(flows, quiet=True) if flows.height else flows


def _add_ranks(rows: pl.DataFrame, *stores: SensorStore | None) -> pl.DataFrame:
    """Add each conversation's `rank`, from the first of `stores` that has a finding about it."""
    query = """SELECT DISTINCT source, finding_peers.peer, port, signal, state
        FROM findings JOIN finding_peers ON finding = number"""
    rows = rows.with_columns(rank=pl.lit(None, pl.Int64))
    for store in filter(None, stores):
        records = []
        for *conversation, signal, state in store.query(query):
            records.append((*conversation, get_rank(SIGNALS_BY_NUMBER[signal].name, state)))
        schema = dict.fromkeys(_IDENTITY[1:4], pl.String()) | {"found": pl.Int64()}
        findings = pl.DataFrame(records, schema, orient="row")
        # Some signals name the address as the peer.
        candidates = pl.concat(
            [rows["key", *_IDENTITY], rows["key", *_IDENTITY].with_columns(peer="address")]
        )
        ranks = candidates.join(findings, _IDENTITY[1:4]).group_by("key").agg(pl.max("found"))
        rows = rows.join(ranks, "key", "left", maintain_order="left")
        rows = rows.with_columns(rank=pl.coalesce("rank", "found")).drop("found")
    return rows


def _select_examples(rows: pl.DataFrame, store: SensorStore, intel: IntelFeed) -> pl.DataFrame:
    """Keep the conversations that have a label, or that can be assumed to be healthy.

    A nameless one that is steady or failing may be the controller of an infection that no rule
    has found, so only a verdict or the sightings in `intel` can make it an example.
    """
    rows = rows.with_columns(common=intel.match_common(rows.with_columns(name=None, tracked=True)))
    is_suspect_device = (col("rank") > HARMLESS).any().over("device")
    is_doubtful = (IS_STEADY | (col("failures") > 0.5)).mean().over("key") > MAX_STEADY_SHARE
    is_trusted = (col("named") == 1) | col("common") | ~(is_doubtful | is_suspect_device)
    rows = rows.filter((col("rank") != OPEN).fill_null(is_trusted), HAS_ENOUGH_CALLS)
    return rows.select(
        *FEATURES,
        conversation=pl.struct("device", "peer", "port").rank("dense"),
        is_infected=col("rank").eq_missing(INFECTED),
        device_hours=pl.lit(24 * count_device_days(store) / max(len(rows), 1)),
    ).cast(EXAMPLE_SCHEMA)
