"""`fedids console` and `fedids accounts`: cases in a browser, and who may see a server's."""

import os
import signal
from contextlib import ExitStack, closing, suppress
from typing import Annotated

from typer import Option

from fedids.commands import options
from fedids.commands.cases import SensorStateOption, find_sensor_state
from fedids_base.errors import FedidsError
from fedids_common.threads import make_thread_limit_environment


def run_console(
    state: SensorStateOption = None,
    listen: Annotated[
        str,
        Option(
            metavar="[HOST:]PORT",
            allow_from_autoenv=False,
            help="On loopback unless HOST is given.",
        ),
    ] = "8470",
    demo: Annotated[
        bool, Option("--demo", help="Show synthetic traffic instead, and keep nothing.")
    ] = False,
) -> None:
    """Read and decide a sensor's cases in a browser, at the link that this prints."""
    os.environ.update(make_thread_limit_environment(1) | dict(os.environ))

    from fedids_console.server import conceal_link, serve_console
    from fedids_detection.store import SensorStore, find_store_path

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if demo:
            from fedids_console.demo import create_demo_state

            state = stack.enter_context(create_demo_state())
        state = find_sensor_state(state)
        if not state.is_dir():
            raise FedidsError(f"There is no directory {state}; give a sensor's --state, or --demo.")
        if find_store_path(state):
            SensorStore(state).close()  # Report a damaged or newer store now.
        link = stack.enter_context(serve_console(state, listen, "--listen", demo=demo))
        link = conceal_link(state, link)
        print(f"The console{', on synthetic traffic,' * demo} is at {link}", flush=True)
        while True:
            signal.pause()


def manage_accounts(
    state: options.ServerStateOption = options.DEFAULT_SERVER_STATE,
    add: Annotated[
        str | None,
        Option(metavar="NAME", allow_from_autoenv=False, help="Print a new account's link."),
    ] = None,
    revoke: Annotated[
        str | None, Option(metavar="NAME", allow_from_autoenv=False, help="Delete this account.")
    ] = None,
) -> None:
    """List the accounts of a server's console, or add or revoke one."""
    from fedids_console import accounts
    from fedids_detection.store import FLEET_FILE_NAME, SensorStore
    from fedids_detection.times import format_minute

    if not (state / FLEET_FILE_NAME).exists():
        raise FedidsError(f"No server has run in {state}; give its --state.")
    with closing(SensorStore(state, create_fleet=True)) as store:
        if revoke is not None:
            accounts.revoke_account(store, revoke)
            print(f"Revoked {revoke}. The link no longer works, and its verdicts stay on record.")
        if add is not None:
            link = accounts.add_account(store, add)
            print(f"{add} signs in with this link, which is secret and is shown only once:\n{link}")
        if add is None and revoke is None:
            rows = accounts.list_accounts(store).items()
            lines = (f"{name}, added {format_minute(created)} UTC" for name, created in rows)
            print("\n".join(lines) or "No accounts. `fedids accounts --add NAME` creates one.")
