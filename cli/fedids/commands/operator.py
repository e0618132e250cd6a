"""The operator's commands, which reach a server through its state directory."""

import json
import shlex
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedids.commands import options
from fedids.commands.options import DEFAULT_SERVER_STATE, JsonOption, ServerStateOption
from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically

if TYPE_CHECKING:
    from fedids_server.rpc.operator_client import OperatorClient


def show_status(
    state: ServerStateOption = DEFAULT_SERVER_STATE, as_json: JsonOption = False
) -> None:
    """Show the current run, the published model and every site."""
    status = _connect_operator(state).get_status()
    if as_json:  # without importing the views, which is slow
        print(json.dumps(status, indent=2))
    else:
        from fedids.views import federation

        federation.show_status(status)


def issue_token(
    state: ServerStateOption = DEFAULT_SERVER_STATE,
    expires: Annotated[str, Option(help="The token's lifetime, such as 30m or 7d.")] = "1d",
    uses: Annotated[int, Option(min=0, max=10**6, help="The site limit; 0 is unlimited.")] = 1,
    token_file: options.TokenFileOption = None,
) -> None:
    """Issue a join token, by default for one site."""
    if not token_file and not sys.stdout.isatty():
        raise FedidsError("A token is printed only to a terminal; in a script, pass --token-file.")
    operator = _connect_operator(state)
    token = operator.issue_token(options.parse_duration(expires, "--expires"), uses)
    print_join_command(token, operator.address, token_file, operator.proxy)


def revoke_site(
    name: Annotated[str, Argument(metavar="SITE")], state: ServerStateOption = DEFAULT_SERVER_STATE
) -> None:
    """Remove a site immediately, and cancel the token that it joined with."""
    _connect_operator(state).revoke(name)
    print(f"Revoked {name}, and the token that it joined with.")


def rotate_authority(
    state: ServerStateOption = DEFAULT_SERVER_STATE,
    finish: Annotated[
        bool, Option("--finish", help="Retire the old authority even if sites still use it.")
    ] = False,
) -> None:
    """Replace the certificate authority. Sites migrate to the new one automatically."""
    pending = _connect_operator(state).rotate(finish=finish)
    print("There is a new authority, and tokens of the old one no longer work.")
    names = ", ".join(pending[:20]) + (f" and {len(pending) - 20} more" if pending[20:] else "")
    if pending and finish:
        print(f"The old one is retired. These had not moved, and may need a new token: {names}.")
    elif pending:
        print(f"The old one is retired once these have connected, or by --finish: {names}.")


def list_controllers(
    state: ServerStateOption = DEFAULT_SERVER_STATE,
    withdraw: Annotated[
        list[str] | None, Option(metavar="PEER", help="Withdraw this controller from every site.")
    ] = None,
    restore: Annotated[list[str] | None, Option(metavar="PEER", help="Undo --withdraw.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the controllers (C2 hosts) that sites have confirmed and shared."""
    from fedids.views.federation import show_controllers

    controllers = _connect_operator(state).update_controllers(withdraw or (), restore or ())
    _print_result(controllers, show_controllers, as_json)


def start_retraining(state: ServerStateOption = DEFAULT_SERVER_STATE) -> None:
    """Start a new run now, on the sites' current data."""
    _connect_operator(state).retrain()
    print("A new run will start; follow it with `fedids status`.")


def rollback_model(
    number: Annotated[
        int, Argument(metavar="[MODEL]", min=0, max=2**31, help="0 selects the previous model.")
    ] = 0,
    state: ServerStateOption = DEFAULT_SERVER_STATE,
) -> None:
    """Republish an earlier model, until the data changes or `fedids models --lift` is run."""
    print(f"Model {_connect_operator(state).rollback(number)} is now the published one.")


def list_models(
    state: ServerStateOption = DEFAULT_SERVER_STATE,
    publish: Annotated[
        int | None, Option(metavar="MODEL", min=1, max=2**31, help="Publish this model manually.")
    ] = None,
    lift: Annotated[bool, Option("--lift", help="Let a new model replace a rollback.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List every model of a server, or with a site's --state, how its model does."""
    from fedids.views.federation import ROLLBACK_NOTICE, show_models
    from fedids_server.publishing.registry import ModelRegistry

    if not (state / "address").exists():
        if publish or lift or not (state / "sensor.sqlite").exists():
            raise FedidsError(f"No server has run in {state}; pass its state directory as --state.")
        from fedids.api.site_report import read_site_report
        from fedids.views.scores import show_site_report

        _print_result(read_site_report(state), show_site_report, as_json)
        return
    if publish or lift:
        _connect_operator(state).publish(publish or 0)
    registry = ModelRegistry(state)
    _print_result(registry.list_models(), show_models, as_json)
    if not as_json and registry.decision.rejected:
        print(ROLLBACK_NOTICE)
    elif not as_json and lift:
        print("No rollback holds, so the next run's model can be published.")


def _print_result[T](result: T, show: Callable[[T], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


def print_join_command(token: str, address: str, path: Path | None, proxy: str | None) -> None:
    """Print the command that joins the server at `address`, and write `token` to `path`.

    With `path`, the token is printed only to a terminal, so that it never enters a log.
    """
    host, _, port = address.rpartition(":")
    host = socket.gethostname() if host in ("[::]", "0.0.0.0") else host
    command = ["fedids", "client", "--server", proxy or f"{host}:{port}"]
    command += ["--tls-name", proxy.rpartition(":")[0]] if proxy else []
    if path:
        if path.exists() and not _is_token_file(path, token):
            raise FedidsError(f"{path} exists and is not a token; choose another --token-file.")
        write_atomically(path, token + "\n", private=True)
    is_hidden = path and not sys.stdout.isatty()
    command += ["--token-file", str(path)] if is_hidden else ["--token", token]
    print(f"A site joins with:\n\n  {shlex.join([*command, '--watch', 'conn.log', '--share'])}\n")
    print("Without --share it only receives. With --data LOGS it trains on those.\n", flush=True)


def _is_token_file(path: Path, token: str) -> bool:
    """Return whether `path` is empty or has the prefix that `token` and all other tokens have."""
    return path.is_file() and token.encode().startswith(path.read_bytes()[: token.index(".")])


def _connect_operator(state: Path) -> OperatorClient:
    from fedids_server.rpc.operator_client import OperatorClient

    return OperatorClient(state)
