import asyncio
import json
import time
from contextlib import closing

import pytest

import fedids
from fedids_detection.cases import verdict_queue
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from fedids_server.fleet.service import FleetService
from fedids_server.options import ServerOptions
from fedids_server.status import SensorStatus, ServerStatus, SiteStatus
from fedids_server.upkeep import SilenceMonitor, run_upkeep
from support.cases import detect_with_state
from support.forwarding import forward_snapshots, read_snapshots
from support.traffic import get_host_address, make_flows


@pytest.mark.parametrize("is_connected", [False, True])
def test_silent_site_notifies_once_across_restarts_and_again_on_recovery(tmp_path, is_connected):
    now = time.time()

    def check_site(monitor, elapsed, site):
        monitor.check_sites(store, {"shop": site}, now + elapsed)
        events = (json.loads(row[0]) for row in store.query("SELECT event FROM notifications"))
        return [event["fedids"]["state"] for event in events]

    silent = SiteStatus(connected=is_connected, sensor=SensorStatus(False, 0, now))
    healthy = SiteStatus(connected=True, sensor=SensorStatus(False, 0, now + 9000))
    with closing(SensorStore(tmp_path, create_fleet=True)) as store:
        monitor = SilenceMonitor(300)
        assert check_site(monitor, 4000, silent) == check_site(monitor, 4299, silent) == []
        assert check_site(monitor, 4300, silent) == ["silent"]
        monitor = SilenceMonitor(300)
        assert check_site(monitor, 5000, silent) == check_site(monitor, 6000, silent) == ["silent"]
        assert check_site(monitor, 9000, healthy) == ["silent", "recovered"]


def test_server_deletes_only_cases_without_a_recent_flow_or_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(verdict_queue, "DELIVERY_SECONDS", 0)
    assert detect_with_state(tmp_path / "site", make_flows(60, 23, peer=get_host_address))
    [old] = read_snapshots(tmp_path / "site")
    recent = old.model_copy(update={"last_seen": time.time() - DAY})

    async def delete_old_case(fleet):
        await fleet.call(forward_snapshots, "old", [old])
        await fleet.call(forward_snapshots, "recent", [recent])
        await fleet.call(forward_snapshots, "pending", [old])
        fedids.verdict(tmp_path, f"{old.id}@pending", "infected")
        task = asyncio.create_task(run_upkeep(fleet, ServerStatus(), ServerOptions(retain=2 * DAY)))
        await asyncio.sleep(0)  # The task queues its deletion before the next call.
        await fleet.call(SensorStore.query, "SELECT 1")
        task.cancel()

    with closing(FleetService(tmp_path, ServerStatus())) as fleet:
        asyncio.run(delete_old_case(fleet))
    assert {case["site"] for case in fedids.cases(tmp_path)} == {"recent", "pending"}
    assert len(fedids.devices(tmp_path)) == 2
