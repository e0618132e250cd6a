"""Partitioning of pooled flows into a test set and a training set for each site."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from pydantic import Field

from fedids_base.errors import FedidsError, get_choice
from fedids_base.seeds import create_rng
from fedids_common.features import Pipeline
from fedids_common.plan import MIN_ROWS, Name, Plan, Settings, get_class_names
from fedids_common.planning.presets import PRESETS
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_common.plugins import PluginRegistry, format_plugin_name, register_anonymous_plugin
from fedids_common.tensors import Array
from fedids_common.wire.channels import SITE_NAME_PATTERN
from fedids_flows.datasets.synthetic import is_synthetic
from fedids_flows.operations import FlowGapTracker, concat_flows
from fedids_flows.schema import BENIGN
from fedids_local import splitting
from fedids_local.attacks import Attack, assign_attackers

log = logging.getLogger(__name__)
MALICIOUS_SHARE = 0.6  # of the paper's subset
VALIDATION_SHARE = 0.2  # of the training flows
MIN_BENIGN = 3 * MIN_ROWS  # at a site of the anomaly task, before it splits off a validation set
SITE_COLUMN = "#site"  # stays in test and validation rows that belong to a particular site
_IDENTITY_COLUMNS = {"ts", "uid", "flow_gap", "id.orig_h", "id.orig_p", "id.resp_h"}
# A plug-in maps the training rows, the site count and a generator to each site's row indices.
PARTITIONS = PluginRegistry[Callable[..., Any] | None](
    "partition",
    "fedids.partitions",
    dict.fromkeys(("iid", "dirichlet", "inner-dirichlet", "shards", "by-file", "centralized")),
    lambda plugin: plugin if callable(plugin) else None,
)


class PartitionConfig(Settings):
    partition: Name = "iid"
    clients: Annotated[int, Field(ge=1, le=100_000)] = 5
    alpha: Annotated[float, Field(ge=0.001)] = 0.5
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    subset: int | None = None
    # Separate from the plan's seed, so that runs with different seeds get the same data.
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    # Stored studies and partitions lack the following fields, so their defaults must be None.
    min_partition_size: Annotated[int, Field(ge=MIN_ROWS)] | None = None
    num_shards_per_partition: Annotated[int, Field(ge=1, le=1000)] | None = None  # None means 2
    attacks: tuple[Attack, ...] | None = None

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        """Apply `overrides` to the settings of `preset`. A partition's own setting implies it."""
        defaults = get_choice("preset", preset, PRESETS)
        partition = "iid" if overrides.get("num_shards_per_partition") is None else "shards"
        partition = partition if overrides.get("alpha") is None else "dirichlet"
        if not isinstance(overrides.get("partition"), str | None):
            overrides["partition"] = register_anonymous_plugin(overrides["partition"], "partition")
        if isinstance(overrides.get("attacks"), str | Mapping):
            overrides["attacks"] = [overrides["attacks"]]
        config = cls(clients=defaults.clients, alpha=defaults.alpha, subset=defaults.subset)
        config = config.with_overrides(partition=partition).with_overrides(**overrides)
        PARTITIONS[config.partition]  # raises for an unknown name, before any data is read
        return config

    @classmethod
    def from_user_options(cls, preset: str, **options: Any) -> Self:
        """Call `from_preset`, and warn of any of `options` that the partition ignores."""
        config = cls.from_preset(preset, **options)
        for option, is_used in config.setting_usage.items():
            if options.get(option) is not None and not is_used:
                names = option.replace("_", "-"), format_plugin_name(config.partition)
                log.warning("--%s has no effect with --partition %s.", *names)
        return config

    @property
    def setting_usage(self) -> dict[str, bool]:
        """Whether the partition uses each of the settings that only some partitions use."""
        return {
            "alpha": self.partition in ("dirichlet", "inner-dirichlet"),
            "clients": self.partition not in ("by-file", "centralized"),
            "num_shards_per_partition": self.partition == "shards",
        }

    def to_record(self) -> dict[str, Any]:
        """Return the settings as JSON values, omitting unset ones that older records lack."""
        return {"subset": None} | self.model_dump(mode="json", exclude_none=True)

    def adapt_plan(self, plan: Plan) -> Plan:
        """Adapt `plan` to centralised training, which is one site with one epoch per round."""
        if self.partition != "centralized":
            return plan
        return plan.with_overrides(epochs=1, keep_optimiser=True, max_rows=10**6, round_rows=10**6)


@dataclass(frozen=True)
class FederatedDataset:
    sites: dict[str, pl.DataFrame]
    test: pl.DataFrame
    synthetic: bool = False
    validation: pl.DataFrame | None = None  # for model selection; no site holds these rows
    conversations: Mapping[str, pl.DataFrame] = field(default_factory=dict)  # by site
    attackers: Mapping[str, Attack] = field(default_factory=dict)  # by site
    unpoisoned: dict[str, pl.DataFrame] = field(default_factory=dict)  # the attackers' own flows
    is_split_by_class: bool = True  # a function or a file can make sites differ in other ways

    def with_attacks(self, attacks: Sequence[Attack] | None) -> Self:
        """Choose the sites that carry out `attacks`, and poison their flows."""
        if not attacks:
            return self
        attackers, pooled = assign_attackers(attacks, list(self.sites)), self.train
        for attack in attacks:  # even one without sites needs a trigger that fits
            attack.poison_flows(pooled.clear(), pooled[:1])
        flows = {name: self.sites[name] for name in attackers}
        poisoned = {name: attackers[name].poison_flows(flows[name], pooled) for name in flows}
        return replace(self, sites=self.sites | poisoned, attackers=attackers, unpoisoned=flows)

    def with_conversations(self, by_log: Mapping[str, pl.DataFrame]) -> Self:
        """Give each site the examples of its log, or else an equal share of whole conversations."""
        if not by_log or by_log.keys() & self.sites.keys():
            return replace(self, conversations=by_log)
        pooled, share = pl.concat(by_log.values()), pl.col("conversation") % len(self.sites)
        shares = {name: pooled.filter(share == index) for index, name in enumerate(self.sites)}
        return replace(self, conversations=shares)

    @property
    def has_site_tests(self) -> bool:
        """Whether `test` can be divided into rows that represent each site."""
        return self.is_split_by_class or SITE_COLUMN in self.test

    @property
    def train(self) -> pl.DataFrame:
        return pl.concat(self.sites.values())

    def __str__(self) -> str:
        row_count, kind = sum(map(len, self.sites.values())), "synthetic " * self.synthetic
        return f"{row_count:,} {kind}flows at {len(self.sites):,} site{'s' * (len(self.sites) > 1)}"


def partition_dataset(
    logs: Mapping[str, pl.DataFrame],
    plan: Plan,
    config: PartitionConfig,
    test: pl.DataFrame | None = None,
    *,
    validate: bool = False,
) -> FederatedDataset:
    """Partition `logs`, or raise `FedidsError` if `plan` cannot be trained on them.

    A test set is split off unless `test` is given, and a validation set if `validate` is true.
    """
    flows = concat_flows(  # frames that were not read from files have no flow gaps yet
        FlowGapTracker()(frame).with_columns(pl.lit(name).alias(SITE_COLUMN))
        for name, frame in logs.items()
    )
    flows = select_usable_flows(flows, plan, config)
    flows = flows if config.partition == "by-file" else flows.drop(SITE_COLUMN)
    if test is None:
        train, test = _split_flows(flows, plan, config.test_share, config.split_seed)
    else:
        train, test = flows, _select_test_flows(test, flows, plan)
    validation = None
    if validate:
        train, validation = _split_flows(train, plan, VALIDATION_SHARE, config.split_seed)
    if config.partition == "by-file":
        sites = {n: train.filter(pl.col(SITE_COLUMN) == n).drop(SITE_COLUMN) for n in logs}
        min_rows = config.min_partition_size or MIN_ROWS
        for name in [name for name, frame in sites.items() if len(frame) < min_rows]:
            log.warning("Left out %s: it has under %d labelled training flows.", name, min_rows)
            del sites[name]
        if not sites:
            cause = f"No file has the {min_rows} labelled training flows that a site needs."
            raise FedidsError(cause, "use --partition iid.")
    else:
        sites = assign_rows(train, plan, config)
    if unknown := sorted(set(test.get_column(SITE_COLUMN, default=())) - {*sites, *logs}):
        cause = f"test has a table for {unknown[0]}, which is not a site"
        raise FedidsError(cause, f"choose from {', '.join(sites):.300}.")
    sites = _drop_sites_without_benign_flows(sites) if plan.is_anomaly else sites
    by_class = config.partition != "by-file" and not PARTITIONS[config.partition]
    return FederatedDataset(
        sites, test, is_synthetic(flows), validation, is_split_by_class=by_class
    )


def _drop_sites_without_benign_flows(sites: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    kept = {n: rows for n, rows in sites.items() if len(rows.filter(label=BENIGN)) >= MIN_BENIGN}
    if not kept:
        raise FedidsError(f"No site has {MIN_BENIGN} benign flows", "lower --clients or add data.")
    if names := ", ".join(name for name in sites if name not in kept):
        log.warning("Left out the sites with under %d benign flows: %.200s.", MIN_BENIGN, names)
    return kept


def _select_test_flows(test: pl.DataFrame, train: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """Return the rows of `test` on which a model trained on `train` can be evaluated."""
    plan, row_count = resolve_plan_from_flows(plan, train), len(test)
    test = FlowGapTracker()(test).drop_nulls("label")
    test = test.filter(Pipeline.from_plan(plan).get_usable_mask(test))
    if test.is_empty():
        raise FedidsError(f"The test data has no labelled flows with the {plan.features} features.")
    if len(test) < row_count:
        log.warning("Left out %d test flows that lack a label or features.", row_count - len(test))
    return test


def select_usable_flows(flows: pl.DataFrame, plan: Plan, config: PartitionConfig) -> pl.DataFrame:
    """Return the labelled `flows` that have `plan`'s features, sampled to `config.subset` rows."""
    # With `declared_clean`, the sensor or --clean has left a flow unlabelled on purpose.
    if plan.is_anomaly and not plan.found.declared_clean and flows["label"].has_nulls():
        log.info("Treating %d unlabelled flows as benign.", flows["label"].null_count())
        flows = flows.with_columns(pl.col("label").fill_null(BENIGN))
    labelled = flows.drop_nulls("label")
    if labelled.is_empty():
        remedy = "add a label column (benign or malicious), or use --clean and --known-bad."
        raise FedidsError("The data has no labelled flows.", remedy)
    plan = resolve_plan_from_flows(plan, labelled)
    pipeline = Pipeline.from_plan(plan)
    usable = labelled.filter(pipeline.get_usable_mask(labelled))
    lacks_columns = pipeline.extractor.row_filter is None or pipeline.find_missing_columns(labelled)
    reason = "need more columns" if lacks_columns else "need IPv4 flows"
    if usable.is_empty():
        raise FedidsError(f"The {plan.features} features {reason}.", "use other features.")
    if len(labelled) < len(flows):
        log.info("Left out %d unlabelled flows.", len(flows) - len(labelled))
    if len(usable) < len(labelled):
        log.info("Left out %d flows, as the features %s.", len(labelled) - len(usable), reason)
    if config.subset:
        return sample_paper_subset(usable, config.subset, config.split_seed)
    return usable


def sample_paper_subset(flows: pl.DataFrame, size: int, seed: int) -> pl.DataFrame:
    """Sample `size` flows, 60% malicious and stratified by family, or all if there are too few."""
    malicious_count = round(size * MALICIOUS_SHARE)
    rng, samples = np.random.default_rng(seed), []
    for label, count in ("malicious", malicious_count), ("benign", size - malicious_count):
        indices = rng.permutation(np.flatnonzero((flows["label"] == label).to_numpy()))
        if len(indices) < count:
            return flows
        families = flows["family"].gather(indices).fill_null("").rank("dense").to_numpy()
        positions = (np.arange(count) + 0.5) * len(indices) / count
        samples.append(indices[families.argsort(kind="stable")][positions.astype(int)])
    return flows[np.sort(np.concatenate(samples))]


def _split_flows(flows: pl.DataFrame, plan: Plan, share: float, seed: int) -> list[pl.DataFrame]:
    """Split `flows` in two, with `share` of them in the second part and every class in both."""
    classes = get_class_names(flows, plan)
    name, smallest_count = min(classes.value_counts().iter_rows(), key=lambda row: row[::-1])
    if smallest_count < 2:
        cause = f"The class {name} has one row, too few to train and test on."
        raise FedidsError(cause, "add rows of it, or choose a coarser --task.")
    test_count = math.ceil(share * len(classes))
    if min(test_count, len(classes) - test_count) < classes.n_unique():
        raise FedidsError(f"{len(classes)} rows are too few to train and test on.", "add data.")
    codes = classes.rank("dense").to_numpy()
    return [flows[rows] for rows in splitting.split_stratified(codes, share, seed)]


def assign_rows(
    train: pl.DataFrame, plan: Plan, config: PartitionConfig
) -> dict[str, pl.DataFrame]:
    """Assign the rows of `train` to numbered sites, as `config.partition` specifies."""
    classes = get_class_names(train, plan).rank("dense").to_numpy()
    site_count = 1 if config.partition == "centralized" else config.clients
    alpha, seed, min_size = config.alpha, config.split_seed, config.min_partition_size
    names: list[Any] = []
    if function := PARTITIONS[config.partition]:
        names, partitions = _call_partition(function, train, site_count, create_rng(seed, "own"))
    elif config.partition == "dirichlet":
        partitions = splitting.assign_dirichlet(classes, site_count, alpha, seed, min_size)
    elif config.partition == "inner-dirichlet":
        partitions = splitting.assign_inner_dirichlet(classes, site_count, alpha, seed)
    elif config.partition == "shards":
        shard_count = config.num_shards_per_partition or 2
        partitions = splitting.assign_shards(classes, site_count, shard_count, seed)
    else:
        partitions = splitting.assign_iid(classes, site_count, seed)
    if (size := min(map(len, partitions))) < (min_size := min_size or MIN_ROWS):
        cause = f"The partition gives a site {size} rows, and min_partition_size is {min_size}"
        raise FedidsError(cause, "use fewer sites, less skew or more data.")
    if not names or not all(isinstance(n, str) and SITE_NAME_PATTERN.fullmatch(n) for n in names):
        names = [f"site-{index + 1:02}" for index in range(len(partitions))]
    return {name: train[rows] for name, rows in zip(names, partitions, strict=True)}


def _call_partition(
    function: Callable[..., Any], train: pl.DataFrame, *arguments: Any
) -> tuple[list[Any], list[Array]]:
    """Call `function` with the `arguments` that it takes, and return its site keys and indices."""
    while arguments:
        with suppress(TypeError):
            inspect.signature(function).bind(train, *arguments)
            break
        arguments = arguments[:-1]
    result = function(train, *arguments)
    if isinstance(result, pl.Series | np.ndarray) and np.shape(result) == (len(train),):
        result = splitting.group_indices(result)
    keys, values = (list(result), result.values()) if isinstance(result, Mapping) else ([], result)
    partitions = list(map(np.asarray, values)) if isinstance(values, Iterable) else []
    if not partitions or not all(
        rows.ndim == 1 and rows.dtype.kind in "iu" and ((rows >= 0) & (rows < len(train))).all()
        for rows in partitions
    ):
        expected = f"an array of row indices below {len(train)} for each site, or each row's site"
        raise FedidsError(f"A partition function must return {expected}, got {result!r:.100}.")
    return keys, partitions


def drop_repeats(test: pl.DataFrame, train: pl.DataFrame) -> pl.DataFrame:
    """Drop rows of `test` that equal a row of `train` except in time, address or source port."""
    ignored = _IDENTITY_COLUMNS | {"label", "family"}
    if keys := [column for column in test.columns if column in train and column not in ignored]:
        return test.join(train, keys, "anti", nulls_equal=True, maintain_order="left")
    return test
