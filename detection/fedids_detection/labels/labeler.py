"""A site's flows for training, labelled by the log, the label rules or the site's sensor."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment.columns import REQUIRED_COLUMNS, add_common_columns
from fedids_detection.enrichment.home_net import DEFAULT_NOTES
from fedids_detection.ingest.batch import detect_in_files
from fedids_detection.labels.conversations import ExampleRecorder
from fedids_detection.labels.pseudo_labels import PseudoLabeler, RouteRecorder
from fedids_detection.options import SensorOptions
from fedids_detection.sensor import Sensor
from fedids_detection.store import STORE_FILE_NAME, SensorStore
from fedids_flows.datasets.synthetic import is_synthetic
from fedids_flows.discovery import find_logs
from fedids_flows.label_rules import LabelRules
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_flows
from fedids_flows.schema import MALICIOUS

log = logging.getLogger(__name__)
type Paths = Sequence[str | Path]


@dataclass
class TrainingLabeler:
    label_rules: LabelRules
    options: SensorOptions
    state: Path | None = None  # the directory with the site's verdicts
    records_examples: bool = True  # for `read_conversations`, which slows the sensor
    has_pseudo_labeled: bool = False
    # Each run has a sensor of its own, which logs only the unusual notes, and each of them once.
    _logged_notes: set[str] = field(default_factory=lambda: set(DEFAULT_NOTES.values()), init=False)
    # The logs of the sensor's last run and their conversations, which saves a second run.
    _last_run: tuple[list[Path], pl.DataFrame] | None = field(default=None, init=False)

    def stream_rule_labeled(
        self, paths: Paths, stats: ReadStats | None = None
    ) -> Iterator[pl.DataFrame]:
        """Use no sensor, for a private run in which one flow must not change others' labels."""
        return map(self.label_rules, stream_flows(paths, mapping=self.options.mapping, stats=stats))

    def stream_pseudo_labeled(
        self, paths: Paths, stats: ReadStats | None = None
    ) -> Iterator[pl.DataFrame]:
        """Read unlabelled logs twice: first with a sensor, and then for their flows."""
        labeler, excluded_count = None, 0
        for flows in stream_flows(paths, mapping=self.options.mapping, stats=stats):
            labeled = self.label_rules(flows)
            if self.needs_pseudo_labels(flows):
                labeler, self.has_pseudo_labeled = (
                    labeler or self._run_sensor(self._select_logs(paths, self.needs_pseudo_labels)),
                    True,
                )
                labeled, count = labeler.label_flows(flows, labeled)
                excluded_count += count
            yield labeled
        if labeler and excluded_count:
            suspects = labeler.suspects["id.orig_h"].sort()
            more = f" and {len(suspects) - 5:,} more" if len(suspects) > 5 else ""
            log.warning(
                "Left %s flows out of training, since the sensor suspects %s. `fedids detect "
                "--state` shows why, and a verdict gives them a label.",
                *(f"{excluded_count:,}", ", ".join(suspects[:5]) + more),
            )

    def read_conversations(self, paths: Paths) -> pl.DataFrame:
        """Return the examples for the conversation model in `paths`."""
        logs = self._select_logs(paths, has_conversations)
        if not (self._last_run and self._last_run[0] == logs):
            self._run_sensor(logs, reads_labels=True)
        assert self._last_run
        (_, examples), self._last_run = self._last_run, None
        return examples

    def needs_pseudo_labels(self, flows: pl.DataFrame) -> bool:
        """In a log with labels, a flow without one is meant to have none, unless under --clean."""
        minimum = 1 if self.label_rules.declares_clean else len(flows)
        return flows["label"].null_count() >= minimum and set(REQUIRED_COLUMNS) <= {*flows.columns}

    def has_flows(self, path: Path) -> bool:
        return self._read_first_flows(path) is not None

    def _read_first_flows(self, path: Path) -> pl.DataFrame | None:
        if not path.is_file():  # a pipe can be read only once
            return None
        try:
            stats = ReadStats(quiet=True)
            return next(stream_flows([path], mapping=self.options.mapping, stats=stats), None)
        except FedidsError:
            return None

    def _select_logs(self, paths: Paths, is_selected: Callable[[pl.DataFrame], bool]) -> list[Path]:
        heads = ((path, self._read_first_flows(path)) for path in find_logs(paths))
        return [path for path, head in heads if head is not None and is_selected(head)]

    def _read_malicious_routes(self, logs: list[Path]) -> pl.DataFrame:
        batches = self.stream_rule_labeled(logs, ReadStats(quiet=True))
        attacks = (flows.filter(label=MALICIOUS)[REQUIRED_COLUMNS] for flows in batches)
        return pl.concat(
            add_common_columns(rows)["id.orig_h", "address", "port"].unique() for rows in attacks
        )

    def _run_sensor(self, logs: list[Path], reads_labels: bool = False) -> PseudoLabeler:
        malicious = self._read_malicious_routes(logs) if logs and reads_labels else None
        with ExitStack() as stack:
            store, recorder = stack.enter_context(SensorStore(None)), RouteRecorder()
            sensor = Sensor(store, self.options)
            sensor.on_flows, sensor.counts.read.quiet = recorder.record_flows, True
            examples = ExampleRecorder()
            sensor.on_features = examples.record_features if self.records_examples else None
            sensor.home.logged_notes, sensor.inventory.logs_new_devices = self._logged_notes, False
            if logs:
                detect_in_files(sensor, logs, Outbox(store, lambda _: None, rate_limited=False))
            has_store = self.state and (self.state / STORE_FILE_NAME).exists()
            site_store = stack.enter_context(SensorStore(self.state)) if has_store else None
            self._last_run = logs, examples.build_examples(store, site_store, malicious)
            return PseudoLabeler.from_sensor_run(recorder, store, site_store)


def has_conversations(flows: pl.DataFrame) -> bool:
    """Return whether `flows` have times and addresses, and are not synthetic."""
    return set(REQUIRED_COLUMNS) <= {*flows.columns} and not is_synthetic(flows)
