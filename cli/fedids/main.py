"""The `fedids` program: its commands, logging and error handling."""

import atexit
import gc
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fedids.commands import (
    cases,
    client,
    compose,
    console,
    data,
    detect,
    operations,
    operator,
    server,
    study,
)
from fedids.commands.application import CONTEXT_SETTINGS, create_app, load_default_map
from fedids.commands.train import evaluate_model, train_model
from fedids_base.errors import FedidsError, escape_control_characters

_PACKAGES = "study local server client console detection common flows base"

app = create_app(
    train=train_model,
    study=study.run_study,
    server=server.run_server,
    client=client.run_client,
    status=operator.show_status,
    token=operator.issue_token,
    revoke=operator.revoke_site,
    rotate=operator.rotate_authority,
    controllers=operator.list_controllers,
    retrain=operator.start_retraining,
    rollback=operator.rollback_model,
    models=operator.list_models,
    detect=detect.run_detection,
    cases=cases.show_cases,
    verdict=cases.record_verdict,
    suppressions=cases.manage_suppressions,
    devices=cases.manage_devices,
    blocklist=operations.print_blocklist,
    backup=operations.back_up_state,
    console=console.run_console,
    accounts=console.manage_accounts,
    evaluate=evaluate_model,
)
data_app = create_app(
    inspect=data.inspect_logs,
    generate=data.generate_log,
    fetch=data.fetch_captures,
    split=data.split_logs,
)
compose_app = create_app(
    prepare=compose.prepare_partitions,
    replica=compose.run_replica,
    watch=compose.monitor_partitions,
)
app.add_typer(data_app, name="data", help="Inspect, download, generate and split flow logs.")
app.add_typer(compose_app, name="compose", hidden=True)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fedids {version('fedids')}")
        raise typer.Exit


@app.callback(context_settings=CONTEXT_SETTINGS)
def apply_global_options(
    context: typer.Context,
    config: Annotated[str | None, typer.Option(help="A TOML file of option defaults.")] = None,
    _: Annotated[
        bool,
        typer.Option(
            "--version", allow_from_autoenv=False, callback=_show_version, help="Show the version."
        ),
    ] = False,
) -> None:
    """Train one IoT malware detector across sites that do not share their traffic.

    Options can also be set in the --config file or in the environment, as in FEDIDS_ROUNDS=20.
    """
    if config:
        context.default_map = load_default_map(config, context.command)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _escape_lines(super().format(record))


def _escape_lines(message: str) -> str:
    return "\n".join(map(escape_control_characters, message.split("\n")))


def _exit_on_signal(signal_number: int, _: object) -> None:
    logging.getLogger("asyncio").disabled = True  # it would log the exit as a task failure
    sys.exit(128 + signal_number)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC errors are reported as FedidsError
    os.environ.setdefault("POLARS_ENGINE_AFFINITY", "in-memory")  # faster on small batches
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # more threads contend on a busy host
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for package in _PACKAGES.split():
        logging.getLogger(f"fedids_{package}").setLevel(logging.INFO)
    logging.getLogger("fedids").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    # Importing torch creates a million long-lived objects, which the garbage collector would
    # otherwise scan repeatedly, and again at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(typer.main.get_command(app)(prog_name="fedids", standalone_mode=False))
    except typer.TyperException as error:
        print(error.format_message(), file=sys.stderr)
        sys.exit(error.exit_code)
    except FedidsError as error:
        sys.exit(_escape_lines(f"Error: {error}"))
    except OSError as error:
        subject = error.filename or "A system call failed"
        sys.exit(_escape_lines(f"Error: {subject}: {error.strerror or error}."))
