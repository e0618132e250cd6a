"""A synthetic log for each replica, which demonstrates how one site's verdict reaches the others.

Each site has a camera with a week of history. The first site's camera is then infected, and the
replay shares a verdict on that case. The second contacted the controller a day earlier, and the
third contacts it afterwards. The fourth starts to use an update service that all the others use.
"""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from secrets import randbelow, token_hex

from fedids_base.errors import FedidsError
from fedids_common.model.file import Model
from fedids_detection.cases.details import read_case_verdicts
from fedids_detection.cases.search import list_cases
from fedids_detection.cases.verdicts import VerdictRequest, record_verdicts
from fedids_detection.intel.feed import IntelFeed
from fedids_detection.rules.scores import FlowScorer
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, HOUR
from fedids_flows.datasets.synthetic import generate_flows

log = logging.getLogger(__name__)
CAMERA = "10.255.255.2"
# These addresses are reserved for documentation (RFC 5737), so no alert names a real host.
VENDOR, UPDATES, CONTROLLER = ("198.51.100.7", 443), ("192.0.2.80", 443), ("203.0.113.66", 6667)
INFECTED_SITE, EXPOSED_SITE, LATE_SITE, UPDATED_SITE = range(4)
HISTORY_DAYS = 8
BENIGN_INTERVAL_SECONDS = 60
EVENT_DELAY_SECONDS = 6  # separates the events on a dashboard

type Endpoint = tuple[str, int]


@dataclass(frozen=True)
class DemoReplay:
    log_path: Path
    state_directory: Path
    site_index: int

    def run(self) -> None:
        """Wait until the site has a model, then start the replay, or resume it after a restart."""
        model_path = self.state_directory / "model.fedids"
        _wait_until(model_path.exists)
        try:
            FlowScorer.from_model(Model.load(model_path)).score(generate_flows(100, 0))
        except FedidsError:
            log.info("The model cannot score flow logs, so nothing is replayed.")
            return
        if not self.log_path.exists():
            log.info("Replaying synthetic traffic in %s.", self.log_path)
            self._write_history()
        threading.Thread(target=self._write_benign_flows, daemon=True).start()
        with closing(SensorStore(self.state_directory)) as store:
            if self.site_index == INFECTED_SITE:
                self._simulate_infection(store)
            elif self.site_index == LATE_SITE:
                _wait_until(lambda: IntelFeed.load(store).controllers, EVENT_DELAY_SECONDS)
                self._write_recent_flows(CONTROLLER)
            elif self.site_index == UPDATED_SITE:
                _wait_until(lambda: IntelFeed.load(store).common, EVENT_DELAY_SECONDS)
                self._write_recent_flows(UPDATES, 20)

    def _write_history(self) -> None:
        now = time.time()
        flows = [(now - hour * HOUR, VENDOR) for hour in range(1, 24 * HISTORY_DAYS)]
        if self.site_index != UPDATED_SITE:
            flows += [(now - day * DAY, UPDATES) for day in range(1, HISTORY_DAYS + 1)]
        if self.site_index == EXPOSED_SITE:
            flows.append((now - DAY, CONTROLLER))
        self._append_flows(sorted(flows))

    def _write_benign_flows(self) -> None:
        while True:
            self._write_recent_flows(VENDOR)
            time.sleep(BENIGN_INTERVAL_SECONDS)

    def _simulate_infection(self, store: SensorStore) -> None:
        if not list_cases(store):
            self._write_recent_flows(CONTROLLER, 3)
        _wait_until(lambda: list_cases(store), EVENT_DELAY_SECONDS)
        for case in list_cases(store):
            if not read_case_verdicts(store, case.id):
                note = "Given by the replay."
                record_verdicts(store, VerdictRequest(case.id, "infected", note, share=True))

    def _write_recent_flows(self, peer: Endpoint, count: int = 1) -> None:
        self._append_flows([(time.time() - 3 * index, peer) for index in reversed(range(count))])

    def _append_flows(self, flows: list[tuple[float, Endpoint]]) -> None:
        with self.log_path.open("a") as file:
            file.write("".join(json.dumps(_make_conn_record(*flow)) + "\n" for flow in flows))


def _make_conn_record(timestamp: float, peer: Endpoint) -> dict[str, object]:
    """Return a Zeek conn.log record of a flow from the camera to `peer`."""
    record: dict[str, object] = {"ts": timestamp, "uid": f"C{token_hex(8)}"}
    record |= {"id.orig_h": CAMERA, "id.orig_p": 32768 + randbelow(28000)}
    record |= {"id.resp_h": peer[0], "id.resp_p": peer[1], "proto": "tcp"}
    record |= {"service": "irc" if peer == CONTROLLER else "ssl"}
    record |= {"duration": 0.5, "conn_state": "SF", "history": "ShADadFf", "missed_bytes": 0}
    record |= {"orig_bytes": 600, "orig_pkts": 9, "orig_ip_bytes": 1080}
    return record | {"resp_bytes": 4000, "resp_pkts": 8, "resp_ip_bytes": 4420}


def _wait_until(condition: Callable[[], object], extra_seconds: float = 0) -> None:
    while not condition():
        time.sleep(1)
    time.sleep(extra_seconds)
