"""The Python API for detection: alerts, cases, verdicts, suppressions and devices."""

from __future__ import annotations  # keeps inspect.signature from resolving deferred names

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedids_base.errors import FedidsError
from fedids_detection.cases import serialization
from fedids_detection.cases import suppressions as suppression_store
from fedids_detection.cases.search import CaseFilter, list_cases
from fedids_detection.cases.serialization import JsonObject
from fedids_detection.cases.verdicts import VerdictRequest, record_verdicts
from fedids_detection.state import edits
from fedids_detection.state.queries import find_device, list_devices
from fedids_detection.store import SensorStore

if TYPE_CHECKING:
    from fedids.api.detector import Detector
    from fedids.api.inputs import Paths

type Time = datetime | float | str


def detect(
    logs: Paths,
    model: Detector | str | Path | None = None,
    *,
    state: str | Path | None = None,
    allowlist: Paths = (),
    known_bad: Paths = (),
    home_net: str | Sequence[str] = (),
    calibrate: Paths = (),
    columns: Mapping[str, str] | None = None,
    follow_until: threading.Event | None = None,
    on_alert: Callable[[JsonObject], object] | None = None,
) -> list[JsonObject]:
    """Return the alerts of `fedids detect`, and pass each to `on_alert` as it is raised.

    With `follow_until`, follow `logs` until that event is set.
    """
    from fedids.api.inputs import to_path_list
    from fedids_detection.options import SensorOptions
    from fedids_detection.service import DetectionJob, run_sensor

    def to_paths(paths: Paths) -> list[Path]:
        return list(map(Path, to_path_list(paths))) if paths else []

    def collect_alert(line: str) -> None:
        alerts.append(json.loads(line))
        if on_alert:
            on_alert(alerts[-1])

    alerts: list[JsonObject] = []
    networks = [home_net] if isinstance(home_net, str) else home_net
    options = SensorOptions(
        to_paths(allowlist), to_paths(known_bad), networks, to_paths(calibrate), columns or {}
    )
    job = DetectionJob(
        list(map(Path, to_path_list(logs))),
        options,
        Path(model) if isinstance(model, str | Path) else (model.model if model else None),
        Path(state) if state else None,
        follow_until,
    )
    run_sensor(job, collect_alert)
    return alerts


def cases(
    state: str | Path,
    *,
    device: str | None = None,
    peer: str | None = None,
    since: Time | None = None,
    until: Time | None = None,
    status: str | None = None,
    site: str | None = None,
) -> list[JsonObject]:
    """Return the cases in the directory `state`, as `fedids cases --json` prints them."""
    start, end = _to_epoch_seconds(since, "--since"), _to_epoch_seconds(until, "--until")
    case_filter = CaseFilter(
        device=device, peer=peer, since=start, until=end, state=status, site=site
    )
    with _open_store(state) as store:
        if site is not None and not store.is_fleet:
            raise FedidsError(f"--site {site} needs a server's --state, and {state} is a sensor's.")
        return list(map(serialization.serialize_case, list_cases(store, case_filter)))


def case(state: str | Path, case_id: str) -> JsonObject:
    """Return one case, with its `flows`, `timeline`, `verdicts` and the device's `usual` peers."""
    with _open_store(state) as store:
        return serialization.read_serialized_case(store, case_id)


def verdict(
    state: str | Path,
    case_id: str,
    verdict: str,
    *,
    note: str = "",
    finding: str | None = None,
    revision: int | None = None,
    share: bool = False,
    share_hosts: str | Sequence[str] = (),
    withdraw: bool = False,
) -> JsonObject:
    """Record `infected`, `harmless`, `cleaned` or `open` for a case or one `finding` of it.

    The verdict is refused if the case has changed since `revision`. `share` sends the case's
    `shareable` hosts to the federation, `share_hosts` sends others, and `withdraw` retracts all.
    Returns the case.
    """
    hosts = [share_hosts] if isinstance(share_hosts, str) else share_hosts
    request = VerdictRequest(
        case_id, verdict.lower(), note, "", finding, revision, share, hosts, withdraw
    )
    with _open_store(state) as store:
        record_verdicts(store, request)
        return serialization.read_serialized_case(store, case_id)


def suppressions(state: str | Path) -> list[JsonObject]:
    """Return what harmless verdicts suppress, as `fedids suppressions --json` prints it."""
    with _open_store(state) as store:
        records = suppression_store.list_suppressions(store)
        return list(map(serialization.serialize_suppression, records))


def remove_suppression(state: str | Path, suppression_id: str) -> None:
    with _open_store(state) as store:
        suppression_store.remove_suppression(store, suppression_id)


def devices(state: str | Path, search: str = "") -> list[JsonObject]:
    """Return the devices that match `search`, as `fedids devices --json` prints them."""
    with _open_store(state) as store:
        return [serialization.serialize_device(store, d) for d in list_devices(store, search)]


def device(state: str | Path, device: int | str) -> JsonObject:
    """Return the one device that has the id, address, MAC or name `device`."""
    with _open_store(state) as store:
        return serialization.serialize_device(store, find_device(store, str(device)))


def name_device(state: str | Path, device: int | str, name: str) -> None:
    """Set the name of `device`, or remove it if `name` is empty."""
    with _open_store(state) as store:
        edits.name_device(store, find_device(store, str(device)).id, name)


def merge_devices(state: str | Path, source: int | str, target: int | str) -> None:
    """Move the addresses, history and cases of the device `source` to the device `target`."""
    with _open_store(state) as store:
        source_id, target_id = (find_device(store, str(key)).id for key in (source, target))
        edits.merge_devices(store, source_id, target_id)


def forget_device(state: str | Path, device: int | str) -> None:
    """Delete the addresses and history of `device`. Its cases are kept."""
    with _open_store(state) as store:
        edits.forget_device(store, find_device(store, str(device)).id)


def _open_store(state: str | Path) -> SensorStore:
    return SensorStore.open_existing(Path(state))


def _to_epoch_seconds(time: Time | None, option: str) -> float | None:
    if not isinstance(time, str):
        return time.timestamp() if isinstance(time, datetime) else time
    from fedids_flows.label_rules import parse_time

    try:
        return parse_time(time, is_end=option == "--until")
    except ValueError:
        raise FedidsError(
            f"{option} {time} is not a time; put the year first, as in 2024-03-01T08:00."
        ) from None
