"""Loading of the data that is passed to `fedids.train` or `fedids.study`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedids.api import inputs
from fedids.api.inputs import Data, Paths, to_path_list
from fedids.api.planning import build_plan
from fedids_base.errors import FedidsError
from fedids_common.features.columns import map_extra_columns
from fedids_common.model.file import Model
from fedids_common.plan import Plan, get_class_names
from fedids_detection.options import SensorOptions
from fedids_flows.label_rules import LabelRules
from fedids_flows.operations import FlowGapTracker, concat_flows
from fedids_local.loading import label_table, read_and_label_logs, sanitize_site_name
from fedids_local.partitioning import SITE_COLUMN, PartitionConfig

log = logging.getLogger(__name__)
MAX_SITES = 1000


@dataclass(frozen=True)
class TrainingData:
    logs: dict[str, pl.DataFrame] | None  # None selects synthetic traffic
    test: pl.DataFrame | None
    defaults: dict[str, Any]  # the options that the data implies
    declared_clean: bool
    conversations: dict[str, pl.DataFrame] = field(default_factory=dict)  # by the keys of `logs`

    def resolve_options(self, *layers: Mapping[str, Any]) -> tuple[Plan, PartitionConfig]:
        """Apply each of the option `layers` in turn to this data's defaults."""
        options = {key: value for layer in layers for key, value in layer.items()}
        passed = {key: value for key, value in options.items() if value is not None}
        if passed.keys() & {"alpha", "clients"} and "partition" in self.defaults.keys() - passed:
            remedy = "leave out clients and alpha, or pass partition to reassign the pooled rows."
            raise FedidsError("The data already assigns each row to a site.", remedy)
        plan, config = _parse_options(self.defaults | passed, warn=True)
        if config.partition == "by-file" and list(self.logs or ()) == ["all"]:
            cause = "partition='by-file' cannot split a single DataFrame."
            raise FedidsError(cause, "pass paths, or a frame for each site.")
        return plan.with_overrides(declared_clean=self.declared_clean), config


def load_training_data(
    data: Data | None,
    test: Data | None,
    partition_by: str | None,
    columns: Mapping[str, str] | None,
    clean: str | Sequence[str] | None,
    known_bad: Paths | None,
    options: Mapping[str, Any],
    reads_conversations: bool = False,
) -> TrainingData:
    """Load and label `data` and `test`. The parameters are those of `fedids.train`."""
    plan, config = _parse_options(options)
    mapping = {**(columns or {}), **map_extra_columns(plan.extra)}
    indicator_paths = list(map(Path, to_path_list(known_bad))) if known_bad else None
    rules = LabelRules.from_options([clean] if isinstance(clean, str) else clean, indicator_paths)
    sensor_options = SensorOptions(known_bad=indicator_paths or (), mapping=mapping)
    declared_clean = rules.declares_clean

    sites = _get_data_by_site(data)
    if partition_by is not None:
        if sites or data is None:
            raise FedidsError(f"partition_by={partition_by!r} needs one table of all sites' rows.")
        if inputs.is_table(data):
            sites = inputs.split_by_column(inputs.to_frame(data), partition_by)
    tests = _get_data_by_site(test, "test")
    if sites and partition_by and inputs.is_table(test):
        frame = inputs.to_frame(test)
        if partition_by in frame.columns and set(map(str, frame[partition_by])) <= sites.keys():
            test = tests = inputs.split_by_column(frame, partition_by)
    sources: list[Any] = [*(sites.values() or [data]), *(tests.values() or [test])]
    tables = filter(inputs.is_table, sources)
    if is_multiclass := any(inputs.has_multiclass_labels(table, mapping) for table in tables):
        log.info("The labels are integers, so 0 is treated as benign.")
    is_multiclass |= bool(plan.initial_model) and inputs.has_integer_classes(plan.found.classes)

    conversations: dict[str, pl.DataFrame] = {}

    def load_source(
        source: Any, config: PartitionConfig, site_name: str | None = None, is_test: bool = False
    ) -> dict[str, pl.DataFrame]:
        nonlocal declared_clean
        is_used = reads_conversations and plan.conversation_alert_rate and not is_test
        examples = dict[str, pl.DataFrame]() if is_used else None
        if inputs.is_paths(source):
            logs, labelled_plan = read_and_label_logs(
                to_path_list(source), config, plan, rules, sensor_options, examples
            )
        else:
            flows = inputs.to_flows(source, mapping, integer_classes=is_multiclass)
            logs, labelled_plan = label_table(flows, plan, rules, sensor_options, examples)
        conversations.update({site_name or name: rows for name, rows in (examples or {}).items()})
        declared_clean |= labelled_plan.found.declared_clean
        return logs

    pooled = config.with_overrides(partition="iid")
    logs: dict[str, pl.DataFrame] | None
    if sites:
        named = _rename_sites(sites).items()
        logs = {name: load_source(source, pooled, name)["all"] for name, source in named}
    elif partition_by is not None:
        sites = inputs.split_by_column(load_source(data, pooled)["all"], partition_by)
        logs = _rename_sites(sites)
    else:
        logs = None if data is None else load_source(data, config)
    defaults = {"task": "family"} if is_multiclass else {}
    defaults |= {"partition": "by-file"} if sites else {}
    test_flows = None
    if tests:
        names = _name_test_sites(test, list(sites or logs or ()), list(logs or ()))
        test_flows = concat_flows(
            FlowGapTracker()(load_source(source, pooled, is_test=True)["all"]).with_columns(
                pl.lit(name).alias(SITE_COLUMN)
            )
            for name, source in zip(names, tests.values(), strict=True)
        )
    elif test is not None:
        test_flows = load_source(test, pooled, is_test=True)["all"]
    return TrainingData(logs, test_flows, defaults, declared_clean, conversations)


def record_text_labels(model: Model, data: object) -> Model:
    """Store in `model` how the `(X, y)` pairs in `data` spell each class, if `y` holds text."""
    sources = _get_data_by_site(data).values() or [data]
    pairs = [source for source in sources if isinstance(source, tuple) and inputs.is_table(source)]
    labels = sorted({label for _, y in pairs for label in y if isinstance(label, str)})
    if not labels:
        return model
    flows = inputs.to_flows((np.arange(len(labels))[:, None], labels), {}, quiet=True)
    names = get_class_names(flows, model.header.plan)
    rows = pl.DataFrame([names, pl.Series("label", labels).gather(flows["x000"].cast(int))])
    # A class that merges several labels, such as malicious, keeps its own name.
    label_by_class = dict(rows.filter(pl.col("class").is_unique()).iter_rows())
    class_labels = [label_by_class.get(name, name) for name in model.classes]
    provenance = model.header.provenance | {"labels": class_labels}
    return replace(model, header=model.header.model_copy(update={"provenance": provenance}))


def _parse_options(options: Mapping[str, Any], warn: bool = False) -> tuple[Plan, PartitionConfig]:
    """Split `options` into a plan and partition settings. `warn` logs those without effect."""
    remaining = dict(options)
    fields = {key: remaining.pop(key) for key in PartitionConfig.model_fields if key in options}
    build_config = PartitionConfig.from_user_options if warn else PartitionConfig.from_preset
    plan = build_plan(**remaining)
    for name in plan.own.keys() - options.get("settings", {}).keys():
        if fields.get(name) is not None:
            remedy = f"pass the plug-in's as settings={{{name!r}: ...}} or with --set."
            raise FedidsError(f"Both a plug-in and the partition have the setting {name}", remedy)
    return plan, build_config(options.get("preset", "default"), **fields)


def _get_data_by_site(data: object, parameter: str = "data") -> dict[str, Any]:
    """Return `data` by site name if it is a mapping or a list of tables, and otherwise `{}`."""
    if isinstance(data, Mapping):
        if not data:
            raise FedidsError(f"{parameter} is an empty mapping; pass a frame for each site.")
        return {str(name): source for name, source in data.items()}
    if isinstance(data, Sequence) and not inputs.is_table(data) and all(map(inputs.is_table, data)):
        return {f"site-{index:02}": table for index, table in enumerate(data, 1)}
    return {}


def _name_test_sites(test: Any, given_names: list[str], site_names: list[str]) -> list[str]:
    """Return the site of each table in `test`. `site_names` are the sanitized `given_names`."""
    if isinstance(test, Mapping):
        renamed = dict(zip(given_names, site_names, strict=True))
        return [renamed.get(str(name), str(name)) for name in test]
    if site_names in ([], ["all"]):  # the partition will number the sites
        return list(_get_data_by_site(test))
    if len(test) != len(site_names):
        cause = f"test has {len(test)} tables for {len(site_names)} sites"
        raise FedidsError(cause, "pass one for each site, or a mapping by site name.")
    return site_names


def _rename_sites[T](logs: Mapping[str, T]) -> dict[str, T]:
    """Return `logs` under sanitized names that are unique regardless of letter case."""
    if len(logs) > MAX_SITES:
        raise FedidsError(f"The data has {len(logs):,} sites; the limit is {MAX_SITES:,}.")
    names = list(map(sanitize_site_name, logs))
    if len({name.lower() for name in names}) < len(names) or names == ["all"]:
        names = [f"{name}-{index}" for index, name in enumerate(names, 1)]
    return dict(zip(names, logs.values(), strict=True))
