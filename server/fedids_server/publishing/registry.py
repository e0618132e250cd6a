"""A server's numbered models, published or withheld, and the operator's decision about them."""

import filecmp
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.model.file import Model
from fedids_common.storage.versions import check_format_version
from fedids_server.publishing.regression_set import RegressionSet
from fedids_server.run.run import RunMetrics

_LISTED_KEYS = (
    "created sites set_aside evaluated_on rows accuracy f1 alert_recall alert_fpr "
    "conversation_model"
)


@dataclass(frozen=True)
class PublishedModel:
    number: int
    content: bytes

    @cached_property
    def sha256(self) -> bytes:
        return hashlib.sha256(self.content).digest()

    def load(self) -> Model:
        return Model.from_bytes(self.content, f"Model {self.number}")


class OperatorDecision(BaseModel, frozen=True):
    version: int = 1
    chosen: int = 0  # the model that the operator selected, which no site may reject
    rejected: tuple[int, ...] = ()  # the models after the target of an active rollback


class ModelRegistry:
    """The immutable files `models/N.*`, and `model.fedids`, a copy of the current model.

    A withheld model is named `N.withheld` until the operator publishes it.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._models = directory, directory / "models"
        self.current: PublishedModel | None = None
        if (path := directory / "model.fedids").exists():
            content = path.read_bytes()
            self.current = PublishedModel(Model.from_bytes(content, path).header.number, content)
        self.decision = OperatorDecision()
        if (path := directory / "decision.json").exists():
            stored = _read_json(path)
            check_format_version(path, stored.get("version", 1), OperatorDecision().version)
            self.decision = OperatorDecision.model_validate(stored)

    def delete_temporary_files(self) -> None:
        for path in self._models.glob(".*.draft"):
            path.unlink()

    def list_numbers(self, suffix: str = "fedids") -> list[int]:
        return sorted(int(p.stem) for p in self._models.glob(f"*.{suffix}") if p.stem.isdigit())

    def list_withheld(self) -> list[int]:
        return self.list_numbers("withheld")

    def get_last_number(self) -> int:
        return max([*self.list_numbers(), *self.list_withheld()], default=0)

    def get(self, number: int) -> PublishedModel | None:
        path = self._models / f"{number}.fedids"
        return PublishedModel(number, path.read_bytes()) if path.exists() else None

    def read_metrics(self, number: int) -> RunMetrics:
        return cast(RunMetrics, _read_json(self._models / f"{number}.json"))

    def read_regression_set(self, number: int) -> RegressionSet:
        return RegressionSet.load(self._models / f"{number}.evidence")

    def has_published(self, path: Path) -> bool:
        copies = self._models.glob("*.fedids")
        return path.is_file() and any(filecmp.cmp(path, copy, shallow=False) for copy in copies)

    def find_run_model(self, run_id: str) -> int | None:
        """Return the model number of `run_id`, if its model was stored just before a crash."""
        last = self.get_last_number()
        return last if last and self.read_metrics(last).get("run") == run_id else None

    def store(self, model: Model, metrics: RunMetrics, regression_set: RegressionSet) -> None:
        stem = self._models / str(model.header.number)
        write_atomically(stem.with_suffix(".json"), json.dumps(metrics, indent=2))
        write_atomically(stem.with_suffix(".evidence"), regression_set.to_bytes(), private=True)
        model.save(stem.with_suffix(".withheld" if metrics["withheld"] else ".fedids"))

    def release(self, number: int) -> None:
        if (path := self._models / f"{number}.withheld").exists():
            Model.load(path)
            path.replace(path.with_suffix(".fedids"))

    def get_validated(self, number: int) -> PublishedModel:
        if number in self.list_withheld():
            remedy = f"to use it, run `fedids models --publish {number}`."
            raise FedidsError(f"Model {number} was withheld", remedy)
        if not (model := self.get(number)):
            numbers = ", ".join(map(str, self.list_numbers())) or "none yet"
            raise FedidsError(f"There is no such model ({number}); this server has {numbers}.")
        model.load()
        return model

    def make_current(self, number: int) -> None:
        self.export(model := self.get_validated(number), self._directory)
        self.current = model

    def save_decision(self, decision: OperatorDecision) -> None:
        write_atomically(self._directory / "decision.json", decision.model_dump_json())
        self.decision = decision

    def export(self, model: PublishedModel, directory: Path) -> None:
        metrics = self.read_metrics(model.number)
        write_atomically(directory / "metrics.json", json.dumps(metrics, indent=2))
        write_atomically(directory / "model.fedids", model.content)

    def list_models(self) -> list[dict[str, Any]]:
        states = dict.fromkeys(self.list_numbers(), "replaced")
        states |= dict.fromkeys(self.decision.rejected, "rolled back")
        states |= dict.fromkeys(self.list_withheld(), "withheld")
        if self.current:
            states[self.current.number] = "current"
        models = []
        for number, state in sorted(states.items()):
            metrics = self.read_metrics(number)
            summary = {"model": number, "state": state, "reason": metrics.get("withheld", "")}
            models.append(summary | {key: metrics.get(key) for key in _LISTED_KEYS.split()})
        return models


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        raise FedidsError(f"{path} is missing or damaged; restore it from a copy.") from None
