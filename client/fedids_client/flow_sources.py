"""The flow sources of `--data` and `--watch`."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_client.dataset import FlowSource
from fedids_detection.labels.conversations import read_stored_examples, read_stored_flows
from fedids_detection.labels.labeler import TrainingLabeler, has_conversations
from fedids_detection.times import DAY, RETENTION_DAYS
from fedids_flows.tailing.rotation import find_log_archives


def create_file_source(paths: Sequence[Path], labeler: TrainingLabeler) -> FlowSource:
    if not paths:
        raise FedidsError("A site needs flows to train on", "give --data FILE or --watch LOG.")
    if Path("-") in paths:
        raise FedidsError("--data must be files, not '-', because each run reads them again.")
    raw_batches = partial(labeler.stream_rule_labeled, paths)
    for flows in raw_batches():
        if (is_pseudo_labeled := labeler.needs_pseudo_labels(flows)) or flows["label"].count():
            is_clean = is_pseudo_labeled or labeler.label_rules.declares_clean
            batches = partial(labeler.stream_pseudo_labeled, paths)
            read = partial(labeler.read_conversations, paths) if has_conversations(flows) else None
            return FlowSource(batches, is_clean, raw_batches, read)
    raise FedidsError(
        f"{paths[0]} has no labelled flows, and no timestamps and addresses to build a baseline",
        "add a label column (benign or malicious), or label it with --clean.",
    )


def create_watched_source(paths: Sequence[Path], labeler: TrainingLabeler) -> FlowSource:
    """Read the live logs at `paths`, and their archives of the last `RETENTION_DAYS`.

    Without any log that can be read again, as in a packet capture, use the sensor's own table.
    """

    def list_logs() -> list[Path]:
        since = time.time() - RETENTION_DAYS * DAY
        logs = [log for path in paths for log in (*find_log_archives(path, since), path)]
        # Just after a rotation, the live log is missing or has no rows.
        return list(filter(labeler.has_flows, logs))

    def read_flows() -> Iterator[pl.DataFrame]:
        if logs := list_logs():
            yield from labeler.stream_pseudo_labeled(logs)
        elif labeler.state and (flows := read_stored_flows(labeler.state)).height:
            yield flows

    def read_raw_flows() -> Iterator[pl.DataFrame]:
        if logs := list_logs():
            yield from labeler.stream_rule_labeled(logs)

    def read_conversations() -> pl.DataFrame:
        if (logs := list_logs()) or not labeler.state:
            return labeler.read_conversations(logs)
        return read_stored_examples(labeler.state)

    return FlowSource(read_flows, True, read_raw_flows, read_conversations)
