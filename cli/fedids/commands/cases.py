"""The commands over a sensor's store: `cases`, `verdict`, `suppressions` and `devices`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedids
from fedids.commands.options import JsonOption
from fedids_base.errors import FedidsError

SensorStateOption = Annotated[
    Path | None,
    Option(help="The state directory of a sensor or a server. Default: the one under ./state."),
]


def _create_flag_option(*names: str, **settings: Any) -> Any:
    """Return an option that no variable sets, since FEDIDS_NAME and others serve other commands."""
    return Option(*names, allow_from_autoenv=False, **settings)


def show_cases(
    case: Annotated[str | None, Argument(metavar="[CASE]", help="Show this case in full.")] = None,
    state: SensorStateOption = None,
    device: Annotated[
        str | None, Option(help="Match a case id, or all or part of an address, MAC or name.")
    ] = None,
    peer: Annotated[str | None, Option(help="Match all or part of an address or domain.")] = None,
    since: Annotated[str | None, Option(help="Match cases with flows from this time on.")] = None,
    until: Annotated[str | None, Option(help="Match cases with flows before this time.")] = None,
    status: Annotated[str | None, Option(help="open, infected, cleaned or harmless.")] = None,
    site: Annotated[str | None, _create_flag_option(help="At a server, match this site.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List a sensor's cases, or show one with its flows and timeline."""
    from fedids.views.cases import print_case, print_cases

    state = find_sensor_state(state)
    if device in ("auto", "cpu", "cuda"):  # FEDIDS_DEVICE or the config file, meant for training.
        device = None
    if case:
        records = [fedids.case(state, case)]
    else:
        records = fedids.cases(
            state, device=device, peer=peer, since=since, until=until, status=status, site=site
        )
    if as_json:
        _print_json_lines(records)
    elif case:
        print_case(records[0], state)
    else:
        print_cases(records, state)


def record_verdict(
    case: Annotated[str, Argument(metavar="CASE")],
    verdict: Annotated[
        str, Argument(metavar="infected|harmless|cleaned|open", help="`open` undoes a verdict.")
    ],
    state: SensorStateOption = None,
    note: Annotated[str, Option(help="The reason, for whoever reads the case later.")] = "",
    finding: Annotated[
        str | None, _create_flag_option(metavar="ID", help="Decide only this finding.")
    ] = None,
    revision: Annotated[
        int | None, _create_flag_option(help="Refuse if the case has changed since this revision.")
    ] = None,
    share: Annotated[
        bool, _create_flag_option("--share", help="Send the case's controllers to the federation.")
    ] = False,
    share_host: Annotated[
        list[str] | None,
        _create_flag_option(metavar="HOST", help="Send this address or name. Repeatable."),
    ] = None,
    withdraw: Annotated[
        bool, _create_flag_option("--withdraw", help="Withdraw the hosts that the case shares.")
    ] = False,
) -> None:
    """Decide a case or one of its findings. A running sensor applies the verdict at once."""
    from fedids.views.cases import print_verdict

    state = find_sensor_state(state)
    before = fedids.case(state, case)
    after = fedids.verdict(
        state,
        case,
        verdict,
        note=note,
        finding=finding,
        revision=revision,
        share=share,
        share_hosts=share_host or (),
        withdraw=withdraw,
    )
    print_verdict(before, after)
    if share and not (after["shared"] or "pending" in after):
        print("Nothing was shared, since the evidence marks no controller; use --share-host.")


def manage_suppressions(
    state: SensorStateOption = None,
    remove: Annotated[
        str | None, _create_flag_option(metavar="ID", help="Remove this suppression.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List what harmless verdicts suppress, or remove a suppression."""
    from fedids.views.cases import print_suppressions

    state = find_sensor_state(state)
    if remove is not None:
        fedids.remove_suppression(state, remove)
        print(f"Removed suppression {remove}. Its traffic can raise a finding again.")
    elif as_json:
        _print_json_lines(fedids.suppressions(state))
    else:
        print_suppressions(fedids.suppressions(state), state)


def manage_devices(
    device: Annotated[
        str | None, Argument(metavar="[DEVICE]", help="An id, address, MAC or name.")
    ] = None,
    state: SensorStateOption = None,
    name: Annotated[
        str | None, _create_flag_option(help="Name DEVICE. An empty name removes it.")
    ] = None,
    merge_into: Annotated[
        str | None,
        _create_flag_option(metavar="OTHER", help="Move DEVICE's history and cases to OTHER."),
    ] = None,
    forget: Annotated[
        bool, _create_flag_option("--forget", help="Delete DEVICE's history, but not its cases.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List a sensor's devices, or show, name, merge or forget one."""
    from fedids.views.cases import print_devices

    state = find_sensor_state(state)
    if (name is not None) + (merge_into is not None) + forget > (device is not None):
        raise FedidsError("Give a DEVICE and only one of --name, --merge-into and --forget.")
    records = fedids.devices(state) if device is None else [fedids.device(state, device)]
    if forget:
        fedids.forget_device(state, records[0]["id"])
        print(f"Forgot device {records[0]['id']} ({records[0]['address']}). Its cases are kept.")
        return
    if merge_into is not None:
        target_id = fedids.device(state, merge_into)["id"]
        fedids.merge_devices(state, records[0]["id"], target_id)
        records = [fedids.device(state, target_id)]
    elif name is not None:
        fedids.name_device(state, records[0]["id"], name)
        records = [fedids.device(state, records[0]["id"])]
    if as_json:
        _print_json_lines(records)
    else:
        print_devices(records, in_full=device is not None)


def find_sensor_state(state: Path | None) -> Path:
    """Return `state`, or else the directory of the only sensor, or server, under ./state."""
    from fedids_detection.store import FLEET_FILE_NAME, STORE_FILE_NAME

    if state:
        return state
    paths = sorted(Path("state").rglob(STORE_FILE_NAME)) or Path("state").rglob(FLEET_FILE_NAME)
    directories = [path.parent for path in paths]
    if len(directories) != 1:
        choices = f"one of {', '.join(map(str, directories))}" if directories else "its directory"
        raise FedidsError(f"It is not clear which sensor is meant; name {choices} with --state.")
    return directories[0]


def _print_json_lines(records: Iterable[object]) -> None:
    for record in records:
        print(json.dumps(record))
