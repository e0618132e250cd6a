"""`fedids blocklist` and `fedids backup`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedids.commands.options import parse_duration
from fedids_base.errors import FedidsError, get_choice

StateOption = Annotated[Path, Option(help="The state directory of a sensor, site or server.")]
_NOTIFY_HELP = "Send findings and verdicts to this webhook or Apprise URL. Repeatable."
NotifyOption = Annotated[list[str] | None, Option(metavar="URL", help=_NOTIFY_HELP)]
RetainOption = Annotated[
    str | None, Option(help="Delete cases that have been inactive for this long, such as 90d.")
]


def parse_retention(text: str | None) -> float | None:
    """Return the seconds of --retain. The minimum keeps `90`, meant as days, from deleting all."""
    seconds = None if text is None else parse_duration(text, "--retain")
    if seconds is not None and seconds < 86400:
        raise FedidsError(f"--retain must be at least 1d, got {text!r}.")
    return seconds


def print_blocklist(
    state: StateOption,
    output_format: Annotated[
        str, Option("--format", allow_from_autoenv=False, help="text, nft or json.")
    ] = "text",
    site: Annotated[
        str | None, Option(help="At the server, add this site's devices and controllers.")
    ] = None,
    expires: Annotated[
        str, Option(allow_from_autoenv=False, help="The maximum lifetime of an entry.")
    ] = "1d",
) -> None:
    """Print the confirmed controllers and infected devices, for a firewall to block."""
    from fedids.api.operations import blocklist
    from fedids_detection.cases.blocklist import format_nftables, format_text
    from fedids_detection.times import format_timestamp

    formatters = {"text": format_text, "nft": format_nftables, "json": None}
    formatter = get_choice("--format", output_format, formatters)
    entries = blocklist(state, site=site, expires=parse_duration(expires, "--expires"))
    if formatter:
        print(formatter(entries), end="")
    for entry in () if formatter else entries:
        print(json.dumps(entry._asdict() | {"until": format_timestamp(entry.until)}))
    if not site and (state / "authority.json").exists():
        print("Sites reuse addresses, so devices are listed only with --site.", file=sys.stderr)


def back_up_state(
    destination: Annotated[Path, Argument(help="A new directory.")], state: StateOption
) -> None:
    """Copy the state of a sensor, site or server consistently, even while it runs."""
    from fedids.api.operations import backup

    backup(state, destination)
    print(f"Copied {state} to {destination}. To restore it, start with --state {destination}.")
