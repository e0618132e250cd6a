"""The state of a run between two rounds, and its storage on disk."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedids_base.errors import FedidsError
from fedids_base.files import annotate_os_errors, write_atomically
from fedids_common.features import Pipeline
from fedids_common.plan import Plan, migrate_v1_plan
from fedids_common.planning.presets import PRESETS, fit_update_limit
from fedids_common.storage import bundle
from fedids_common.strategies.base import Global
from fedids_common.tensors import Array, TensorGroups, Weights
from fedids_common.updates.update import RoundContext
from fedids_common.wire.versions import FEATURES_VERSION
from fedids_server.status import Exclusion, RoundRecord

log = logging.getLogger(__name__)
FORMAT = bundle.BundleFormat("checkpoint", 3)


class RunProgress(BaseModel, frozen=True):
    run: str
    requested: Plan  # before completion from the sites' data, to detect changed settings
    plan: Plan
    feature_version: int = FEATURES_VERSION
    round: int = 0
    finished_at: float | None = None
    available_sites: list[str] = []  # at the last round, without those that decline
    site_rows: dict[str, int] = {}  # of the screened sites; 0 if an older format did not store it
    update_count: int = 0  # accepted updates
    clipped_count: int = 0  # those of them that reached `update_limit`
    last_accepted: dict[str, int] = {}
    last_losses: dict[str, float] = {}  # only for a strategy with `select`
    strikes: dict[str, int] = {}  # harmful updates minus harmless ones
    exclusions: dict[str, Exclusion] = {}

    def list_changed_settings(self, requested: Plan) -> list[str]:
        """List the settings in which `requested` differs from the plan of this run."""
        old, new = (plan.to_flat_dict(exclude={"found"}) for plan in (self.requested, requested))
        # In format 2, a preset had one limit for all optimisers. The run keeps that limit.
        if new["update_limit"] == fit_update_limit(self.requested):
            del new["update_limit"]
        changed = [key for key, value in new.items() if value != old[key]]
        return changed + ["the features' version"] * (self.feature_version != FEATURES_VERSION)


@dataclass(frozen=True)
class Checkpoint:
    progress: RunProgress
    fitted: TensorGroups
    model: Global
    buffers: Array
    smoothed: Weights  # the moving average of the global models, which is published
    conversations: Checkpoint | None = None  # the state of the conversation model's training

    @property
    def weights(self) -> Weights:
        return Weights(self.model.parameters, self.buffers)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline.from_plan(self.progress.plan, self.fitted)

    @property
    def next_round(self) -> RoundContext:
        return RoundContext(self.progress.plan, self.progress.round + 1, self.model.parameters)

    def to_bytes(self) -> bytes:
        groups = {"global": self.weights._asdict(), "smoothed": self.smoothed._asdict()}
        groups |= {"shared": self.model.shared, "private": self.model.private}
        if self.conversations:
            groups["conversation"] = {
                "file": np.frombuffer(self.conversations.to_bytes(), np.uint8)
            }
        return FORMAT.pack(self.progress.model_dump(mode="json"), self.fitted | groups)

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        return cls._from_bytes(path.read_bytes(), path)

    @classmethod
    def _from_bytes(cls, content: bytes, path: Path) -> Checkpoint:
        header, groups = FORMAT.unpack(content, path)
        try:
            if header["version"] == 1:
                header["plan"] = migrate_v1_plan(header["plan"])
                # The run continues unguarded; the preset's new default is no changed setting.
                header["requested"]["guards"] = header["requested"]["preset"] == "default"
            if header["version"] < 3:
                header["available_sites"], reasons = header["roster"], header.get("set_aside", {})
                header["exclusions"] = {name: text.split(": ", 1) for name, text in reasons.items()}
                header["site_rows"] = dict.fromkeys(header["roster"], 0)
                # Such a run weights a site by the rows that it trains on in a round.
                plan = Plan.model_validate(header["plan"])
                most_rows = min(plan.found.most_rows or plan.round_rows, plan.round_rows)
                header["plan"] = plan.with_overrides(most_rows=most_rows)
            # An earlier run continues without the conversation model, which is no changed setting.
            preset = PRESETS.get(header["requested"].get("preset"))
            rate = preset.plan.conversation_alert_rate if preset else 0
            is_private = Plan.model_validate(header["requested"]).privacy.epsilon
            header["requested"].setdefault("conversation_alert_rate", 0 if is_private else rate)
            progress = RunProgress.model_validate(header)
        except ValueError:
            message = f"{path} has settings that this version of fedids does not support"
            raise FedidsError(message, "upgrade, or pass --new-run.") from None
        weights, smoothed = Weights(**groups.pop("global")), Weights(**groups.pop("smoothed"))
        model = Global(weights.parameters, groups.pop("shared"), groups.pop("private"))
        nested = groups.pop("conversation", None)
        conversations = cls._from_bytes(nested["file"].tobytes(), path) if nested else None
        return cls(progress, groups, model, weights.buffers, smoothed, conversations)


class CheckpointStore:
    """Two files written alternately, so that the corruption of one loses a single round."""

    def __init__(self, directory: Path) -> None:
        self._slots = [directory / f"checkpoint-{slot}.fedids" for slot in "ab"]
        self._history = directory / "rounds.jsonl"

    def save(self, checkpoint: Checkpoint, record: RoundRecord | None = None) -> None:
        if record:
            with annotate_os_errors(self._history), self._history.open("a") as history:
                history.write(f"\n{json.dumps(vars(record))}")
        self._write_checkpoint(checkpoint)

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        progress, content = checkpoint.progress, checkpoint.to_bytes()
        write_atomically(self._slots[progress.round % 2], content, private=True)
        if progress.finished_at:  # in both, or corruption would publish the model a second time
            write_atomically(self._slots[1 - progress.round % 2], content, private=True)

    def load(self) -> Checkpoint | None:
        valid, damaged = [], []
        for path in filter(Path.exists, self._slots):
            try:
                valid.append(Checkpoint.read(path))
            except bundle.CorruptBundleError:
                damaged.append(path)
        if damaged and not valid:
            raise FedidsError(
                f"{damaged[0]} is damaged and there is no other checkpoint",
                "restore it from a copy, or pass --new-run to train again with the same members.",
            )
        latest = max(valid, key=lambda state: state.progress.round, default=None)
        if damaged and latest:
            log.error("%s is damaged; using round %d instead.", damaged[0], latest.progress.round)
        return latest

    def clear(self) -> None:
        for path in (*self._slots, self._history):
            path.unlink(missing_ok=True)

    def read_history(self) -> list[RoundRecord]:
        """Return the last record of each round, since a crash can repeat a round."""
        records: dict[int, RoundRecord] = {}
        for line in self._history.read_bytes().splitlines() if self._history.exists() else []:
            with suppress(ValueError, TypeError):  # truncated by a crash, and written again later
                record = RoundRecord(**json.loads(line))
                records[record.round] = record
        return list(records.values())
