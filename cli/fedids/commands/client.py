"""`fedids client`: the process of one site."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedids.commands import options
from fedids.commands.detect import SensorArguments
from fedids.commands.operations import NotifyOption, RetainOption, parse_retention
from fedids_common.threads import make_thread_limit_environment


def run_client(
    server: Annotated[str, Option(metavar="HOST:PORT", help="The server's address.")],
    sensor: SensorArguments,
    more_data: Annotated[list[Path] | None, Argument(metavar="[PATH]...", hidden=True)] = None,
    data: Annotated[list[Path] | None, Option(help="Training logs: files or directories.")] = None,
    token: Annotated[str | None, Option(help="The join token, needed only to enrol.")] = None,
    token_file: Annotated[Path | None, Option(help="Read the token from this file.")] = None,
    state: Annotated[Path, Option(help="The site's state directory.")] = Path("state/client"),
    name: Annotated[str | None, Option(help="The site's name in the federation.")] = None,
    clean: options.CleanOption = None,
    watch: Annotated[
        list[Path] | None, Option(help="A live log to monitor. Alerts go to standard output.")
    ] = None,
    tls_name: Annotated[
        str | None, Option(help="The TLS server name to send: the NAME of the server's --proxy.")
    ] = None,
    share: Annotated[
        bool, Option("--share", help="Train on the watched log, and share intel from it.")
    ] = False,
    forward_cases: Annotated[
        bool, Option("--forward-cases", help="Send cases and sensor health to the server.")
    ] = False,
    accept_verdicts: Annotated[
        bool, Option("--accept-verdicts", help="Let the server decide the forwarded cases.")
    ] = False,
    ignore: Annotated[
        list[str] | None, Option(help="Ignore other sites' `sightings` or `controllers`.")
    ] = None,
    accept_list: Annotated[
        list[str] | None, Option(help="Use the server's `known-bad` list or `allowlist`.")
    ] = None,
    notify: NotifyOption = None,
    retain: RetainOption = None,
    device: options.DeviceOption = "auto",
    engine: options.EngineOption = "auto",
    threads: Annotated[int, Option(min=1, help="Threads for reading logs. Training uses one.")] = 1,
    max_rows: Annotated[int | None, Option(min=10, help="The maximum flows in memory.")] = None,
    max_epsilon: Annotated[
        float | None, Option(min=0, help="Accept only private runs, up to this total budget.")
    ] = None,
    require_secure: Annotated[
        bool, Option("--require-secure", help="Accept only runs with secure aggregation.")
    ] = False,
    pin: Annotated[int, Option(min=0, max=2**31, help="Use this model, not the newest.")] = 0,
    metrics: options.MetricsOption = None,
    console: options.ConsoleOption = None,
    wait: Annotated[
        str | None, Option(help="The connection timeout. Default: 60s until enrolled, then inf.")
    ] = None,
    once: Annotated[
        bool, Option("--once", help="Exit with the server, once a new model has arrived.")
    ] = False,
    relabel: Annotated[bool, Option(hidden=True)] = True,  # the Compose replay disables it
) -> None:
    """Join a federation, train on this site's flows, and detect with each published model."""
    os.environ.update(make_thread_limit_environment(threads))

    from fedids_client import service
    from fedids_common.training.compute import ComputeConfig
    from fedids_flows.label_rules import LabelRules

    # An enrolled site needs no token, so its token file may have been deleted.
    if token_file and (token_file.exists() or not (state / "identity.json").exists()):
        token = token_file.read_text("utf-8-sig", errors="replace")
    is_live = bool(watch or sensor.interface)
    sensor_options = replace(sensor.to_options(), skips_bad_feeds=is_live)
    home_networks = sensor_options.parse_home_networks()
    client_options = service.ClientOptions(
        server=server,
        state=state,
        data=[*(data or []), *(more_data or [])],
        token=token,
        name=name,
        tls_name=tls_name,
        label_rules=LabelRules.from_options(clean, sensor.known_bad, home_networks, is_live),
        watch=watch or [],
        share=share,
        forward_cases=forward_cases,
        accept_verdicts=accept_verdicts,
        ignore=ignore or [],
        accept_lists=accept_list or [],
        notify=notify or [],
        retain=parse_retention(retain),
        sensor=sensor_options,
        compute=ComputeConfig(device, engine),
        max_rows=max_rows,
        max_epsilon=max_epsilon,
        require_secure=require_secure,
        metrics=metrics,
        console=console,
        wait=None if wait is None else options.parse_duration(wait, "--wait"),
        pin=pin,
        once=once,
        relabel=relabel,
    )
    service.run_client(client_options)
