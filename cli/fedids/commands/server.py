"""`fedids server`: the aggregation server."""

import gc
import logging
import shlex
import signal
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fedids.commands import options
from fedids.commands.operations import NotifyOption, RetainOption, parse_retention
from fedids.commands.operator import print_join_command
from fedids.commands.options import parse_duration
from fedids_base.errors import FedidsError

log = logging.getLogger(__name__)
_SETTLE_HELP = "Start with a quorum once no site has joined for this long, such as 10s."


def run_server(
    *,
    state: options.ServerStateOption = options.DEFAULT_SERVER_STATE,
    listen: Annotated[str, Option(metavar="[HOST:]PORT", help="The listen address.")] = "50051",
    proxy: Annotated[
        str | None, Option(metavar="NAME:PORT", help="A proxy that routes here by TLS server name.")
    ] = None,
    clients: Annotated[int | None, Option(help="Start once this many sites have joined.")] = None,
    plan_arguments: options.PlanArguments,
    quorum: Annotated[
        int | None, Option(help="The sites needed for a round. Default: half of --clients, or 1.")
    ] = None,
    settle: Annotated[str | None, Option(help=_SETTLE_HELP)] = None,
    deadline: Annotated[str, Option(help="The timeout for each task at a site.")] = "5m",
    grace: Annotated[str, Option(help="How long to wait for a site to reconnect.")] = "20s",
    retrain_every: Annotated[str | None, Option(help="The time between runs, such as 1d.")] = None,
    test: Annotated[list[Path] | None, Option(help="Labelled flows to evaluate on.")] = None,
    out: Annotated[Path | None, Option(help="A directory to copy the current model to.")] = None,
    overwrite: options.OverwriteOption = False,
    token_file: options.TokenFileOption = None,
    token_expires: Annotated[str, Option(help="The lifetime of the join token.")] = "1d",
    metrics: options.MetricsOption = None,
    console: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Serve a console for all sites' cases.")
    ] = None,
    console_url: Annotated[
        str | None, Option(help="The console's public address, behind a proxy or NAT.")
    ] = None,
    notify: NotifyOption = None,
    silent_after: Annotated[str, Option(help="Notify of a site that is away this long.")] = "5m",
    retain: RetainOption = None,
    distribute_known_bad: Annotated[
        list[Path] | None, Option(help="A threat feed for the sites that accept it. Repeatable.")
    ] = None,
    distribute_allowlist: Annotated[
        list[Path] | None, Option(help="An allowlist for the sites that accept it. Repeatable.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Exit once the model is delivered.")] = False,
    new_run: Annotated[
        bool, Option("--new-run", help="Discard the stored run, but keep members and models.")
    ] = False,
    synthetic: Annotated[
        bool, Option("--synthetic", help="Mark the model as trained on synthetic traffic.")
    ] = False,
    handover: Annotated[Path | None, Option(hidden=True, help="See `compose prepare`.")] = None,
) -> None:
    """Run the aggregation server, and print the command with which a site joins."""
    import asyncio

    from fedids.views.progress import log_round
    from fedids_flows.reading import stream_flows
    from fedids_flows.sampling import sample_flows
    from fedids_server.options import ServerOptions
    from fedids_server.server import open_server

    if console_url and not console:
        raise FedidsError("--console-url needs --console", "add --console [HOST:]PORT.")
    plan = plan_arguments.to_plan()
    if handover:
        from fedids_local.compose.preparation import TEST_FILE_NAME, ComposeServerConfig

        config = ComposeServerConfig.load(handover)
        plan, clients, synthetic = config.plan, config.clients, config.synthetic
        grace, test = f"{config.grace_seconds}s", [handover / TEST_FILE_NAME]
    interval = None if retrain_every is None else parse_duration(retrain_every, "--retrain-every")
    server_options = ServerOptions().with_overrides(
        listen=listen,
        proxy=proxy,
        clients=clients,
        quorum=quorum,
        settle=None if settle is None else parse_duration(settle, "--settle"),
        deadline=parse_duration(deadline, "--deadline"),
        grace=parse_duration(grace, "--grace"),
        retrain_every=interval,
        metrics=metrics,
        notify=notify,
        silent_after=parse_duration(silent_after, "--silent-after"),
        retain=parse_retention(retain),
        distribute_known_bad=distribute_known_bad,
        distribute_allowlist=distribute_allowlist,
        out=out,
        overwrite=overwrite,
        once=once,
        new_run=new_run,
        synthetic=synthetic,
    )
    token_lifetime = parse_duration(token_expires, "--token-expires")
    if test and plan.is_personalised:
        log.warning("--test has no effect, since only the sites can score their own models.")
    test_flows = sample_flows(stream_flows(test), plan.max_rows, 0) if test else None
    if test_flows is not None and not test_flows["label"].count():
        raise FedidsError("The --test data has no labelled flows; add a label column.")

    async def serve_federation() -> None:
        # Cancel on SIGTERM, as asyncio does on SIGINT, so that connections close cleanly.
        if task := asyncio.current_task():
            task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with open_server(state, plan, server_options) as server, AsyncExitStack() as stack:
            log.info("Listening on %s, with mutual TLS.", server.address)
            if console:
                from fedids_console.server import serve_console

                origin = stack.enter_context(
                    serve_console(
                        state, console, "--console", public_url=console_url, accounts_only=True
                    )
                )
                prefix = "docker compose exec server " if handover else ""
                suffix = "" if handover else f" --state {shlex.quote(str(state))}"
                message = "The console is at %s\nTo sign in, run `%sfedids accounts --add NAME%s`."
                log.info(message, origin, prefix, suffix)
            token = server.members.issue_startup_token(token_lifetime, clients)
            print_join_command(token, server.address, token_file or state / "join.token", proxy)
            if clients:
                message = "The token has %d of its %d uses left; `fedids token` issues another."
                log.info(message, server.members.count_startup_token_uses(clients), clients)
            await server.serve(test_flows, lambda record: log_round(record, server.status.rounds))
        if reason := server.status.latest_withheld:
            if not server.status.model:
                raise FedidsError(reason, "check the sites' labels, or train for longer.")
            print(reason)
        print(f"The model is {(out or state) / 'model.fedids'}.")

    gc.freeze()  # otherwise a full collection would scan all of torch's objects during a round
    try:
        asyncio.run(serve_federation())
    except asyncio.CancelledError:
        raise Exit(128 + signal.SIGTERM) from None
