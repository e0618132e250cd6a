"""The flows of a study, and their split into training partitions and a test set for each trial."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.features import Pipeline
from fedids_common.features.paper.raw import PAPER
from fedids_common.plan import Plan
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_flows.discovery import find_logs
from fedids_flows.operations import concat_flows
from fedids_flows.schema import MALICIOUS
from fedids_local import partitioning
from fedids_local.loading import read_logs
from fedids_local.partitioning import FederatedDataset, PartitionConfig, select_usable_flows
from fedids_study.trial import Trial

# The plan fields that affect the split. Trials that agree on them share a cached split.
SPLIT_FIELDS = {"task", "grouping", "features", "table_features"}
type _Split = tuple[pl.DataFrame, pl.DataFrame]


class StudyDataset:
    def __init__(self, paths: Sequence[Path], columns: Mapping[str, str] | None = None) -> None:
        self.files, self._columns = find_logs(paths), columns
        self.flows = concat_flows(read_logs(paths, PartitionConfig(), columns).values())
        self._split_cached = lru_cache(maxsize=32)(self._split)

    @cached_property
    def captures(self) -> dict[str, pl.DataFrame]:
        """The flows of each file, largest first. Empty if there is only one file."""
        if len(self.files) < 2:
            return {}
        logs = read_logs(self.files, PartitionConfig(partition="by-file"), self._columns)
        return dict(sorted(logs.items(), key=lambda item: -len(item[1])))

    @cached_property
    def checksum(self) -> str:
        """The checksum of the parsed flows, which changes with the labels and column mapping."""
        return compute_checksum([self.flows])

    def get_trial_checksum(self, trial: Trial) -> str:
        return self._captures_checksum if trial.scenario.held_out_capture else self.checksum

    def compute_file_checksums(self) -> dict[str, str]:
        checksums = {}
        for path in filter(Path.is_file, self.files):
            with path.open("rb") as file:
                checksums[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
        return checksums

    @property
    def non_ipv4_flow_count(self) -> int:
        if not set(PAPER.required_columns) <= set(self.flows.columns):
            return 0
        return int((~Pipeline("paper", PAPER, ()).get_usable_mask(self.flows)).sum())

    def is_too_small_for_subset(self, trial: Trial) -> bool:
        """Return whether there are too few benign or malicious flows for the subset of `trial`."""
        labels = select_usable_flows(self.flows, trial.plan, trial.partition_config)["label"]
        expected = trial.partition_config.subset, partitioning.MALICIOUS_SHARE
        return (len(labels), (labels == MALICIOUS).mean()) != expected

    def build_federation(self, trial: Trial) -> FederatedDataset:
        """Split the flows for `trial`, or raise `FedidsError` if they cannot support it."""
        if trial.method.view == "no-addresses" and "id.resp_h" not in self.flows.columns:
            raise FedidsError("The data has no addresses to remove (column id.resp_h).")
        plan_json, config = trial.plan.model_dump_json(include=SPLIT_FIELDS), trial.partition_config
        by_time, held_out = trial.scenario.split_by_time, trial.scenario.held_out_capture
        return self._split_cached(plan_json, config, by_time, held_out)

    @cached_property
    def _captures_checksum(self) -> str:
        captures = self.captures.items()
        return compute_checksum(flows.with_columns(file=pl.lit(name)) for name, flows in captures)

    def _split(
        self, plan_json: str, config: PartitionConfig, by_time: bool, held_out: str | None
    ) -> FederatedDataset:
        plan = Plan.model_validate_json(plan_json)
        if by_time:
            train, test = self._split_by_time(plan, config)
        elif held_out is not None:
            train, test = self._split_by_capture(held_out, plan, config)
        else:
            return partitioning.partition_dataset({"all": self.flows}, plan, config)
        return FederatedDataset(partitioning.assign_rows(train, plan, config), test)

    def _split_by_time(self, plan: Plan, config: PartitionConfig) -> _Split:
        if "ts" not in self.flows.columns or self.flows["ts"].drop_nulls().n_unique() < 2:
            raise FedidsError("A split by time requires at least two timestamps (column ts).")
        flows = select_usable_flows(self.flows.drop_nulls("ts"), plan, config)
        is_train = flows["ts"] < flows["ts"].quantile(1 - config.test_share)
        if flows["label"].filter(is_train).n_unique() < 2:
            raise FedidsError(f"The earliest {is_train.sum():,} flows have only one class.")
        return flows.filter(is_train), flows.filter(~is_train)

    def _split_by_capture(self, held_out: str, plan: Plan, config: PartitionConfig) -> _Split:
        if not self.captures:
            raise FedidsError(f"A held-out capture requires several files, got {len(self.files)}.")
        others = concat_flows(flows for name, flows in self.captures.items() if name != held_out)
        train = select_usable_flows(others, plan, config)
        test = self.captures[held_out].drop_nulls("label")
        pipeline = Pipeline.from_plan(resolve_plan_from_flows(plan, train))
        if (test := test.filter(pipeline.get_usable_mask(test))).is_empty():
            raise FedidsError(f"{held_out} has no labelled flows that the feature set supports.")
        common_columns = [column for column in train.columns if column in test.columns]
        return train.select(common_columns), test.select(common_columns)


def compute_checksum(tables: Iterable[pl.DataFrame]) -> str:
    digest = hashlib.sha256()
    for table in tables:
        for chunk in table.iter_slices(100_000):
            digest.update(chunk.write_csv().encode())
    return digest.hexdigest()
