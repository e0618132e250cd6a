"""The Python API for containment and upkeep, at a site or the server."""

from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_detection.cases.blocklist import BlocklistEntry, build_blocklist
from fedids_detection.store import SensorStore
from fedids_detection.store.backup import back_up_state
from fedids_detection.times import DAY


def blocklist(
    state: str | Path, *, site: str | None = None, expires: float = DAY
) -> list[BlocklistEntry]:
    """Return the `kind`, `host` and `until` of each entry, which lasts up to `expires` seconds."""
    if not 1 <= expires <= 365 * DAY:
        raise FedidsError(f"--expires must be between 1s and 365d, got {expires:g}s.")
    with SensorStore.open_existing(Path(state)) as store:
        return build_blocklist(store, site, expires)


def backup(state: str | Path, destination: str | Path) -> None:
    """Copy the directory `state`, even while it is in use, to the new directory `destination`."""
    back_up_state(Path(state), Path(destination))
