"""`fedids train` and `fedids evaluate`."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedids.commands import options
from fedids.commands.tracking import TrackingArguments
from fedids_base.files import check_output_paths, lock_output_directory, write_atomically

_DATA_HELP = "Logs, labelled or not: files or directories. Default: synthetic traffic."
_ATTACK_HELP = "Simulate flip-labels, scale-update, backdoor or a TOML inline table. Repeatable."


def train_model(
    *,
    data: Annotated[
        list[Path] | None,
        Argument(metavar="[DATA]...", envvar="FEDIDS_DATA", help=_DATA_HELP),
    ] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("runs/train"),
    plan: options.PlanArguments,
    clients: options.ClientsOption = None,
    partitioning: options.PartitionArguments,
    attack: Annotated[list[str] | None, Option(help=_ATTACK_HELP)] = None,
    transport: Annotated[str, Option(help="One of grpc, inprocess, docker and dask.")] = "grpc",
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    device: options.DeviceOption = "auto",
    engine: options.EngineOption = "auto",
    column: options.ColumnOption = None,
    clean: options.CleanOption = None,
    known_bad: options.KnownBadOption = None,
    metrics: options.MetricsOption = None,
    tracking: TrackingArguments,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Train and test a detector with a server and client processes on this machine."""
    from fedids.api.training import train
    from fedids.views.progress import track_rounds
    from fedids.views.scores import show_training_summary

    model_path, metrics_path = out / "model.fedids", out / "metrics.json"
    with lock_output_directory(out):
        old_site_paths = list(out.glob("personalised/*.fedids"))
        check_output_paths(model_path, metrics_path, *old_site_paths, overwrite=overwrite)
        for package in ("fedids_server", "fedids_client"):
            logging.getLogger(package).setLevel(logging.WARNING)
        detector = train(
            data or None,
            **plan.to_keywords(),
            **vars(partitioning),
            clients=clients,
            attacks=attack and [options.parse_setting(f"attack={text}")[1] for text in attack],
            columns=options.parse_columns(column),
            clean=clean,
            known_bad=known_bad,
            transport=transport,
            scheduler=scheduler,
            device=device,
            engine=engine,
            metrics=metrics,
            callbacks=tracking.to_callbacks(),
            progress=track_rounds,
        )
        detector.save(model_path, overwrite=True)
        for path in old_site_paths:
            path.unlink()
        for name, site_detector in detector.site_detectors.items():
            site_detector.save(out / "personalised" / f"{name}.fedids")
        write_atomically(metrics_path, json.dumps(detector.metrics, indent=2))
    show_training_summary(detector.metrics or {}, detector.model.pipeline.description)
    print(f"Wrote {model_path} and {metrics_path}.")
    if detector.site_detectors:
        print(f"The scores are those of the sites' own models, in {out / 'personalised'}.")


def evaluate_model(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model.fedids file.")],
    data: options.DataArgument,
    column: options.ColumnOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score a model on labelled flows, or give its alert rate on a site's unlabelled logs."""
    from fedids.api.detector import load_model
    from fedids.views.scores import show_evaluation

    metrics = load_model(model).evaluate(data, columns=options.parse_columns(column))
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        show_evaluation(metrics)
