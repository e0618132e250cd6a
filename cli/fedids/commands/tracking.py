"""The options of `fedids train` and `fedids study` that record runs in an experiment tracker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option


@dataclass(frozen=True)
class TrackingArguments:
    mlflow: Annotated[str | None, Option(metavar="URI", help="Record runs in MLflow.")] = None
    tensorboard: Annotated[Path | None, Option(help="Write TensorBoard logs here.")] = None

    def to_callbacks(self) -> list[Any]:
        if not (self.mlflow or self.tensorboard):
            return []  # without the slow import, which would delay the fork server's start
        from fedids.api.callbacks import MLflowCallback, TensorBoardCallback

        targets: Any = (MLflowCallback, self.mlflow), (TensorBoardCallback, self.tensorboard)
        return [make_callback(target) for make_callback, target in targets if target]
