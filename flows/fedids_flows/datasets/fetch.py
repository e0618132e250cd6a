"""Download of the small IoT-23 captures from their publisher."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from fedids_base.errors import FedidsError
from fedids_base.files import atomic_write
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_flows

PUBLISHER_URL = "https://mcfp.felk.cvut.cz/publicDatasets/IoT-23-Dataset/IndividualScenarios"
CREDIT = (
    "IoT-23 was captured and labelled by Stratosphere Laboratory. Cite: S. Garcia, A. Parmisano,\n"
    "M. J. Erquiaga (2020), doi:10.5281/zenodo.4743746.\n"
    "Terms: it is reported as CC BY 4.0 on Zenodo, while the captures' own READMEs ask for the\n"
    "laboratory's authorization. Read the publisher's terms before you use or share it."
)
CAPTURES = (
    *(f"CTU-Honeypot-Capture-{number}-1" for number in (4, 5, 7)),
    *(f"CTU-IoT-Malware-Capture-{number}-1" for number in (8, 20, 34, 42, 44)),
)
_SUBDIRECTORIES = {"CTU-Honeypot-Capture-7-1": "/Somfy-01"}
MAX_BYTES = 100 << 20  # the largest of these has 3 MB
TIMEOUT_SECONDS = 30

ProgressCallback = Callable[[int, int | None], None]  # received bytes, and total bytes if known


def fetch_capture(capture: str, path: Path, base_url: str, on_progress: ProgressCallback) -> int:
    """Download the log of `capture` to `path` if it is valid, and return its flow count."""
    if not base_url.startswith(("https://", "http://")):
        raise FedidsError(f"--base-url must start with https:// or http://, got {base_url}.")
    url = f"{base_url.rstrip('/')}/{capture}{_SUBDIRECTORIES.get(capture, '')}/bro/conn.log.labeled"
    with atomic_write(path) as temporary_path:
        try:
            _download_file(url, temporary_path, on_progress)
        except (OSError, HTTPException, ValueError) as error:
            raise FedidsError(
                f"Could not download {url} ({getattr(error, 'reason', error)})",
                "retry, which keeps the finished captures, or give a mirror with --base-url.",
            ) from error
        # Published checksums disagree with one another, so parsing is the check.
        stats = ReadStats(quiet=True)
        try:
            batches = stream_flows([temporary_path], stats=stats)
            is_valid = sum(flows["label"].count() for flows in batches) > 0 and not stats.skipped
        except FedidsError:
            is_valid = False
        if not is_valid:
            raise FedidsError(f"{url} is not a complete, labelled Zeek log", "check --base-url.")
    return stats.rows


def _download_file(url: str, path: Path, on_progress: ProgressCallback) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        total_bytes = response.length
        while chunk := response.read(1 << 16):
            file.write(chunk)
            if max(file.tell(), total_bytes or 0) > MAX_BYTES:
                raise ValueError(f"the response is over {MAX_BYTES >> 20} MiB")
            on_progress(file.tell(), total_bytes)
        if total_bytes is not None and file.tell() < total_bytes:
            raise ValueError("the connection closed early")
