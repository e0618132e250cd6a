"""The callbacks of `train` and `study`, which record runs in MLflow or TensorBoard."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fedids_base.errors import FedidsError
from fedids_common.plan import Plan
from fedids_local.partitioning import PartitionConfig

log = logging.getLogger(__name__)
type LogScores = Callable[[int, dict[str, Any]], object]  # takes a round number and its scores


@runtime_checkable
class Callback(Protocol):
    def open_run(self, name: str, settings: dict[str, str]) -> AbstractContextManager[LogScores]:
        """Start to record a run, and yield a function that records the scores of one round."""


@dataclass(frozen=True)
class MLflowCallback:
    """Records each run in MLflow. An argument that is None keeps MLflow's current setting."""

    tracking_uri: str | None = None
    experiment: str | None = None

    def __post_init__(self) -> None:
        _require_extra("mlflow")

    @contextmanager
    def open_run(self, name: str, settings: dict[str, str]) -> Iterator[LogScores]:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # mlflow reads it at import
        import mlflow

        if self.tracking_uri:
            mlflow.set_tracking_uri(self.tracking_uri)
        if self.experiment:
            mlflow.set_experiment(self.experiment)
        with mlflow.start_run(run_name=name, nested=True) as run:
            mlflow.log_params(settings)
            # The active run belongs to this thread, and rounds can be reported from another.
            yield lambda step, scores: mlflow.log_metrics(scores, step, run_id=run.info.run_id)


@dataclass(frozen=True)
class TensorBoardCallback:
    """Records each run in a new subdirectory of `log_dir`."""

    log_dir: str | Path = "runs/tensorboard"

    def __post_init__(self) -> None:
        _require_extra("tensorboard")

    @contextmanager
    def open_run(self, name: str, settings: dict[str, str]) -> Iterator[LogScores]:
        # torch's SummaryWriter wraps these, but importing torch can take longer than the run.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        def log_scores(step: int, scores: Mapping[str, float]) -> None:
            values = [{"tag": tag, "simple_value": value} for tag, value in scores.items()]
            writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
            writer.flush()

        directory = f"{datetime.now():%Y%m%d-%H%M%S-%f}-{re.sub(r'[^\w=.]+', '-', name)[:60]}"
        with closing(EventFileWriter(str(Path(self.log_dir, directory)))) as writer:
            writer.add_event(Event(wall_time=time.time(), summary=hparams_pb(settings)))
            yield log_scores


@contextmanager
def open_callbacks(
    callbacks: Sequence[Callback], name: str, plan: Plan, config: PartitionConfig
) -> Iterator[Callable[..., None]]:
    """Open a run in each of `callbacks`, and yield a function that passes scores to them all."""

    def log_scores(step: int, scores: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {prefix + key: value for key, value in scores.items() if isinstance(value, float)}
        for logger in list(loggers):
            try:
                logger(step, numbers)
            except Exception as error:  # an unreachable tracker must not end the training
                log.warning("A callback failed in round %d, and is now disabled: %s", step, error)
                loggers.remove(logger)

    values = plan.to_flat_dict(mode="json", exclude={"found"}) | config.model_dump()
    settings = {key: str(value) for key, value in values.items()}
    with ExitStack() as stack:
        try:
            loggers = [stack.enter_context(item.open_run(name, settings)) for item in callbacks]
        except Exception as error:  # each library has its own exception classes
            raise FedidsError(f"A callback cannot start: {error}") from error
        yield log_scores
        try:
            stack.close()
        except Exception as error:  # raising it would lose the trained model
            log.warning("A callback failed to end its run: %s", error)


def split_callbacks(callbacks: Sequence[Any]) -> tuple[list[Callback], list[Any]]:
    """Return the items of `callbacks` that record runs, and those that are plain functions."""
    if not isinstance(callbacks, Sequence) or any(
        isinstance(item, type) or not (callable(item) or isinstance(item, Callback))
        for item in callbacks
    ):
        cause = f"callbacks must be a list of callback objects, got {callbacks!r:.60}"
        raise FedidsError(cause, "pass one such as [fedids.TensorBoardCallback()].")
    return [item for item in callbacks if not callable(item)], list(filter(callable, callbacks))


def _require_extra(name: str) -> None:
    if not find_spec(name):
        raise FedidsError(f"This callback needs {name}; run `pip install 'fedids[{name}]'`.")
