"""Loading of a local federation's logs into memory, sampled to a row limit."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from fedids_common.plan import Plan
from fedids_detection.labels.labeler import TrainingLabeler, has_conversations
from fedids_detection.options import SensorOptions
from fedids_flows.discovery import find_logs
from fedids_flows.label_rules import LabelRules
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_flows
from fedids_flows.sampling import sample_flows
from fedids_flows.writing import write_flows
from fedids_local.partitioning import PartitionConfig

log = logging.getLogger(__name__)
MAX_ROWS = 1_000_000
_EXTENSIONS = re.compile(r"(\.(gz|bz2|xz|zst|csv|tsv|json|parquet|labeled|log))+$")


def read_and_label_logs(
    paths: Sequence[str | Path],
    config: PartitionConfig,
    plan: Plan,
    label_rules: LabelRules,
    options: SensorOptions,
    conversations: dict[str, pl.DataFrame] | None = None,
) -> tuple[dict[str, pl.DataFrame], Plan]:
    """Label `paths` as a site would. Pseudo-labels set `declared_clean` in the returned plan.

    `conversations` receives the examples of each log that has any.
    """
    labeler = TrainingLabeler(label_rules, options, records_examples=conversations is not None)
    reader = labeler.stream_rule_labeled if plan.privacy.epsilon else labeler.stream_pseudo_labeled
    examples: list[pl.DataFrame] = []

    def read_group(group: Sequence[str | Path], stats: ReadStats) -> Iterator[pl.DataFrame]:
        yield from reader(group, stats)
        if conversations is not None:
            examples.append(labeler.read_conversations(group))

    logs = read_logs(paths, config, reader=read_group)
    if conversations is not None:
        conversations |= {n: rows for n, rows in zip(logs, examples, strict=True) if rows.height}
    if labeler.has_pseudo_labeled:
        log.info("The sensor labelled the unlabelled logs, so scores show only agreement with it.")
    return logs, plan.with_overrides(declared_clean=labeler.has_pseudo_labeled or None)


def label_table(
    flows: pl.DataFrame,
    plan: Plan,
    label_rules: LabelRules,
    options: SensorOptions,
    conversations: dict[str, pl.DataFrame] | None,
) -> tuple[dict[str, pl.DataFrame], Plan]:
    """Do the same for `flows` in memory, which get pseudo-labels only if they have no others."""
    logs = {"all": label_rules(flows)}
    if conversations is None or flows.is_empty() or not has_conversations(flows):
        return logs, plan
    config, options = PartitionConfig(), replace(options, mapping={})  # `flows` are already mapped
    with TemporaryDirectory(prefix="fedids-") as directory:  # the sensor reads only files
        write_flows(flows.sort("ts"), path := Path(directory, "flows.parquet"))
        relabelled = read_and_label_logs([path], config, plan, label_rules, options, conversations)
    return (logs, plan) if logs["all"]["label"].count() else relabelled


def read_logs(
    paths: Sequence[str | Path],
    config: PartitionConfig,
    mapping: Mapping[str, str] | None = None,
    reader: Callable[[Sequence[str | Path], ReadStats], Iterator[pl.DataFrame]] | None = None,
) -> dict[str, pl.DataFrame]:
    """Read `paths` into one frame named `all`, or one per file for the by-file partition."""
    groups: dict[str, Sequence[str | Path]] = {"all": paths}
    if config.partition == "by-file":
        files = find_logs(paths)
        groups = {name: [file] for name, file in zip(derive_site_names(files), files, strict=True)}
    logs, row_limit = {}, MAX_ROWS // len(groups)
    for name, group in groups.items():
        stats = ReadStats()
        flows = (
            reader(group, stats) if reader else stream_flows(group, mapping=mapping, stats=stats)
        )
        logs[name] = sample_flows(flows, row_limit, config.split_seed)
        if stats.rows > row_limit:
            log.info("Using a sample of %d of the %d flows of %s.", row_limit, stats.rows, name)
    return logs


def derive_site_names(files: Sequence[Path]) -> Iterator[str]:
    """Name sites after `files`, or after their directories if those differ more, as in IoT-23."""
    stems = [_EXTENSIONS.sub("", file.name) for file in files]
    parents = [file.absolute().parent.name for file in files]
    names = list(map(sanitize_site_name, parents if len(set(stems)) < len(set(parents)) else stems))
    has_duplicates = len(set(names)) < len(names)
    return (f"{name}-{index}" if has_duplicates else name for index, name in enumerate(names, 1))


def sanitize_site_name(name: str) -> str:
    """Make `name` valid in a certificate and as a directory name."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:52] or "site"
