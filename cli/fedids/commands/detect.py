"""`fedids detect`: alerts from logs."""

import gc
import hashlib
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from fedids.commands.operations import NotifyOption, RetainOption, parse_retention
from fedids.commands.options import (
    ColumnOption,
    ConsoleOption,
    KnownBadOption,
    MetricsOption,
    OverwriteOption,
    parse_columns,
)
from fedids_base.errors import FedidsError
from fedids_common.threads import make_thread_limit_environment

if TYPE_CHECKING:
    from fedids_detection.options import SensorOptions

PARTIAL_READ_EXIT_STATUS = 3


@dataclass(frozen=True)
class SensorArguments:
    """The sensor options that `detect` and `client --watch` share."""

    allowlist: Annotated[
        list[Path] | None, Option(help="A file of peers and ports that raise no alert.")
    ] = None
    known_bad: KnownBadOption = None
    home_net: Annotated[
        list[str] | None,
        Option(metavar="NETWORK", help="The site's networks, if some are public. Repeatable."),
    ] = None
    calibrate: Annotated[
        list[Path] | None, Option(help="A log of this site's clean traffic, to set thresholds by.")
    ] = None
    column: ColumnOption = None
    interface: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A network interface to capture from, live. Repeatable."),
    ] = None

    def to_options(self) -> SensorOptions:
        from fedids_detection.options import SensorOptions

        lists = (
            self.allowlist or (),
            self.known_bad or (),
            self.home_net or (),
            self.calibrate or (),
        )
        return SensorOptions(*lists, parse_columns(self.column), self.interface or ())


def run_detection(
    sensor_arguments: SensorArguments,
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[MODEL] LOG...",
            help="An optional model.fedids file, then logs: files, directories, or - for stdin.",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        Option(help="Keep history and cases here. Default with --follow: under state/detect."),
    ] = None,
    follow: Annotated[bool, Option("--follow", help="Keep reading as the logs grow.")] = False,
    scores: Annotated[
        Path | None, Option(help="Also write each flow's scores to this file, or - for stdout.")
    ] = None,
    metrics: MetricsOption = None,
    console: ConsoleOption = None,
    overwrite: OverwriteOption = False,
    name: Annotated[str | None, Option(help="The site's name, for alerts.")] = None,
    notify: NotifyOption = None,
    retain: RetainOption = None,
) -> None:
    """Name infected devices: alerts as Suricata EVE JSON lines, then a table of their cases."""
    # Reading and detection have a thread each. Thread pools within them would only add memory.
    os.environ.update(make_thread_limit_environment(1) | dict(os.environ))

    from fedids.views.cases import print_summary
    from fedids_detection.cases.outbox import get_stdout_writer
    from fedids_detection.service import DetectionJob, run_sensor

    write_alert = get_stdout_writer()
    paths, interfaces = paths or [], sensor_arguments.interface or []
    model, logs = (paths[0], paths[1:]) if paths and _is_model_file(paths[0]) else (None, paths)
    if not logs and not interfaces:
        cause = f"{model} is a model; name the logs after it" if model else "Name some logs"
        raise FedidsError(f"{cause}, or give --interface.")
    stop = threading.Event() if follow or interfaces else None
    if stop and Path("-") not in logs:
        state = state or _get_default_state([*logs, *(Path("/", name) for name in interfaces)])
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop.set())
    console_context = None
    if console:
        if not (stop and state):
            raise FedidsError(
                "--console needs --follow, and --state for a pipe; add them, "
                "or use `fedids console`."
            )
        from fedids_console.server import serve_embedded_console

        console_context = serve_embedded_console(state, console)
    gc.freeze()  # Otherwise every collection traverses all imported objects.
    job = DetectionJob(
        logs,
        sensor_arguments.to_options(),
        model,
        state,
        stop,
        scores,
        overwrite,
        metrics,
        console_context,
        name,
        notify or (),
        parse_retention(retain),
    )
    summary = run_sensor(job, write_alert)
    print_summary(summary, state)
    if failed_files := summary.counts.read.failed_files:
        print(f"Logs that could not be read whole: {len(failed_files):,}.", file=sys.stderr)
        raise Exit(PARTIAL_READ_EXIT_STATUS)


def _is_model_file(path: Path) -> bool:
    """Recognize a model by its suffix, or by the safetensors header: a length, then JSON."""
    if path.suffix.lower() == ".fedids" or not path.is_file():
        return path.suffix.lower() == ".fedids"
    with path.open("rb") as file:
        return file.read(10).endswith(b'\0\0\0\0{"')


def _get_default_state(logs: list[Path]) -> Path:
    names = b"\0".join(sorted(bytes(log.absolute()) for log in logs))
    return Path("state/detect", hashlib.sha256(names).hexdigest()[:12])
