"""Poisson sampling for a private run, in which each flow is kept independently.

A fixed-size sample is not independent: one flow displaces another, and a flow of a new class takes
that class's whole reserve from the rest. Here the rates depend only on the noisy class counts.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import polars as pl

from fedids_client.dataset import FlowSource, LocalDataset
from fedids_common.plan import Plan, get_class_names
from fedids_common.training.noise import sample_secure_uniform
from fedids_flows.labels import has_class
from fedids_flows.sampling import collect_flows


def count_classes(source: FlowSource, plan: Plan) -> Counter[str]:
    counts = Counter[str]()
    for flows in _read_classified_flows(source, plan):
        counts.update(dict(get_class_names(flows, plan).value_counts().iter_rows()))
    return counts


def sample_privately(source: FlowSource, plan: Plan, rates: Mapping[str, float]) -> LocalDataset:
    """Keep each flow at its class's rate in `rates`, and hold it out at `plan.holdout`."""

    def sample_batch(flows: pl.DataFrame) -> pl.DataFrame:
        classes = get_class_names(flows, plan).cast(pl.String)
        row_rates = classes.replace_strict(rates, default=1.0, return_dtype=pl.Float64)
        return flows.filter(sample_secure_uniform(len(flows)) < row_rates.to_numpy())

    flows = collect_flows(map(sample_batch, _read_classified_flows(source, plan)))
    is_validation = sample_secure_uniform(len(flows)) < plan.holdout
    return LocalDataset(flows.filter(~is_validation), flows.filter(is_validation))


def _read_classified_flows(source: FlowSource, plan: Plan) -> Iterator[pl.DataFrame]:
    """Drop flows whose family has no class, because an error would reveal them to the server."""
    for batch in (source.raw_batches or source.batches)():
        labelled = batch.drop_nulls("label")
        yield labelled.filter(has_class(labelled, plan.task, plan.grouping))
