import shutil
import time
from contextlib import closing
from unittest.mock import ANY

import pytest

import fedids
from fedids_console.demo import create_demo_state
from fedids_detection.cases import verdict_queue
from fedids_detection.cases.repository import delete_expired_cases
from fedids_detection.cases.verdicts import VerdictRequest, record_verdicts
from fedids_detection.fleet import replica
from fedids_detection.fleet.sites import list_sites
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from support.cases import add_finding_peer, detect_with_state
from support.forwarding import forward_snapshots, read_snapshots, sync_site
from support.traffic import DEVICE, get_host_address, make_flows, make_name_records


@pytest.fixture
def site(tmp_path):
    detect_with_state(tmp_path / "site", make_flows(300, 2323, peer=get_host_address))
    return tmp_path / "site"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(verdict_queue, "DELIVERY_SECONDS", 0)
    with closing(SensorStore(tmp_path, create_fleet=True)) as store:
        yield store


def test_case_is_copied_without_its_flows(tmp_path, store, site):
    [case] = fedids.cases(site)
    uids = {flow["uid"] for flow in fedids.verdict(site, case["id"], "infected")["flows"]}
    [snapshot] = read_snapshots(site)
    assert uids
    assert not [uid for uid in uids if f'"{uid}"' in snapshot.model_dump_json()]
    forward_snapshots(store, "Clinic", [snapshot])
    assert fedids.cases(tmp_path) == [fedids.cases(site)[0] | {"site": "Clinic", "device_id": ANY}]
    assert fedids.case(tmp_path, f"{case['id'].upper()}@Clinic")["flows"] == []


def test_each_finding_and_verdict_is_inserted_once(store, site):
    store.query("CREATE TEMP TABLE inserts (name)")
    for table in ("findings", "verdicts"):
        store.query(
            f"""CREATE TEMP TRIGGER count_{table} AFTER INSERT ON {table}
            BEGIN INSERT INTO inserts VALUES ('{table}'); END"""
        )
    for verdict in ("infected", "cleaned"):
        fedids.verdict(site, fedids.cases(site)[0]["id"], verdict)
        forward_snapshots(store, "clinic", 2 * read_snapshots(site))
    names = [row[0] for row in store.query("SELECT * FROM inserts")]
    assert names == ["findings", "verdicts", "verdicts"]


def test_digest_follows_peers_verdicts_and_names(site):
    [case] = fedids.cases(site)
    digests = {read_snapshots(site)[0].digest}
    for change in (
        lambda: add_finding_peer(site, case["findings"][0]["id"], "203.0.113.9"),
        lambda: fedids.verdict(site, case["id"], "open", note="Looking."),
        lambda: fedids.name_device(site, case["device_id"], "Camera"),
    ):
        change()
        digests.add(read_snapshots(site)[0].digest)
    assert len(digests) == 4


def test_site_cannot_alter_the_cases_or_verdicts_of_another(tmp_path, store, site):
    [snapshot] = read_snapshots(site)
    forward_snapshots(store, "clinic", [snapshot])
    before = fedids.verdict(tmp_path, snapshot.id, "infected")
    key = f"{snapshot.id}@clinic"
    forged = snapshot.model_copy(update={"id": key})
    fields = {"erased": [snapshot.id, key], "refusals": {1: ""}}
    assert forward_snapshots(store, "shop", [forged], **fields) == ["malformed"]
    forward_snapshots(store, "shop", [snapshot.model_copy(update={"name": "Renamed"})])
    assert fedids.case(tmp_path, key) == before | {"id": key}
    with store.transaction() as db:
        assert replica.read_replica_digests(db, "other") == {}


@pytest.mark.parametrize("changes", [{"signal": 999}, {"state": "x"}, {"flow_count": 2**64}])
def test_invalid_case_is_refused_alone(tmp_path, store, site, changes):
    [valid] = read_snapshots(site)
    findings = [valid.findings[0].model_copy(update=changes)]
    invalid = valid.model_copy(update={"id": "ab", "findings": findings})
    assert forward_snapshots(store, "clinic", [invalid, valid]) == ["malformed"]
    assert [case["id"] for case in fedids.cases(tmp_path)] == [valid.id]


def test_quota_bounds_one_site_and_spares_the_others(tmp_path, store, site, monkeypatch):
    [snapshot] = read_snapshots(site)
    monkeypatch.setattr(replica, "MAX_SITE_BYTES", 3.5 * len(snapshot.model_dump_json()))
    copies = [snapshot.model_copy(update={"id": f"{index:08x}"}) for index in range(5)]
    assert forward_snapshots(store, "clinic", copies) == ["quota", "quota"]
    assert forward_snapshots(store, "shop", copies[:3] + copies[:1]) == []
    assert [record.is_over_quota for record in list_sites(store)] == [True, False]
    assert len(fedids.cases(tmp_path)) == 6


def test_open_case_evicts_closed_case_at_quota(tmp_path, store, site, monkeypatch):
    [snapshot] = read_snapshots(site)
    monkeypatch.setattr(replica, "MAX_SITE_BYTES", 2.5 * len(snapshot.model_dump_json()))
    findings = [finding.model_copy(update={"state": "cleaned"}) for finding in snapshot.findings]
    closed = [
        snapshot.model_copy(update={"id": f"{index:08x}", "findings": findings})
        for index in range(3)
    ]
    assert forward_snapshots(store, "clinic", closed) == ["quota"]
    assert forward_snapshots(store, "clinic", [snapshot]) == []
    assert [case["state"] for case in fedids.cases(tmp_path)] == ["open", "cleaned"]


def test_waiting_verdict_is_only_repeated_or_cancelled(tmp_path, store, site):
    [snapshot] = read_snapshots(site)
    forward_snapshots(store, "clinic", [snapshot])
    record_verdicts(store, *2 * [VerdictRequest(snapshot.id, "infected", author="ana")])
    with pytest.raises(fedids.FedidsError, match=r"infected by ana .* still waits for clinic"):
        fedids.verdict(tmp_path, snapshot.id, "harmless")
    assert "pending" not in fedids.verdict(tmp_path, snapshot.id, "open")


def test_device_is_not_edited_at_the_server(tmp_path, store, site):
    forward_snapshots(store, "clinic", read_snapshots(site))
    assert fedids.devices(tmp_path)[0]["site"] == "clinic"
    with pytest.raises(fedids.FedidsError, match="edit this one at its site"):
        fedids.forget_device(tmp_path, fedids.devices(tmp_path)[0]["id"])


def test_search_finds_the_same_cases_as_at_the_site(tmp_path, store):
    with create_demo_state() as site:
        camera = fedids.cases(site)[0]
        fedids.name_device(site, camera["device_id"], "Écran")
        forward_snapshots(store, "clinic", read_snapshots(site))
        mac = camera["mac"].upper()
        devices = "écran", "192.168.1.2", "168.1.2", camera["device"], camera["id"], "RECORDER"
        peers = "203.0.113.6", "203.0.113.66", "0.113", "13.66", "192.0.2.7", "energy"
        for options in (
            *({"device": text} for text in (*devices, mac, mac.replace(":", "-")[3:])),
            *({"peer": text} for text in peers),
        ):
            results = (fedids.cases(state, **options) for state in (site, tmp_path))
            expected, actual = ([case["id"] for case in cases] for cases in results)
            assert actual == expected, options


def test_forwarded_hosts_have_no_control_characters(tmp_path, store, site):
    [snapshot] = read_snapshots(site)
    hosts = {"shareable": ["a\x1b[2J"], "shared": [("b\x1b[2J", 2**32)]}
    forward_snapshots(store, "clinic", [snapshot.model_copy(update=hosts)])
    case = fedids.case(tmp_path, snapshot.id)
    assert (case["shareable"], case["shared"]) == ([r"a\x1b[2J"], [r"b\x1b[2J"])


def test_case_that_the_site_deleted_is_erased(tmp_path, store, site):
    sync_site(store, "clinic", site)
    with SensorStore(site) as site_store, site_store.transaction() as db:
        assert delete_expired_cases(db, DAY, time.time())
    sync_site(store, "clinic", site)
    assert not fedids.cases(tmp_path)


def test_lost_case_is_kept_with_its_device_and_decided_at_the_server(tmp_path, store, site):
    fedids.name_device(site, DEVICE, "Camera")
    sync_site(store, "clinic", site)
    [before] = fedids.cases(tmp_path)
    shutil.rmtree(site)
    detect_with_state(site, make_flows(60, 23, device="10.0.0.9", peer=get_host_address))
    for _ in range(2):
        sync_site(store, "clinic", site)
    assert fedids.cases(tmp_path, device=DEVICE) == [before | {"lost": True, "device_id": ANY}]
    devices = {(device["name"], device["address"]) for device in fedids.devices(tmp_path)}
    assert devices == {("Camera", DEVICE), (None, "10.0.0.9")}
    assert fedids.verdict(tmp_path, before["id"], "harmless")["state"] == "harmless"


def test_recovered_case_is_no_longer_lost(tmp_path, store, site):
    for state in (site, tmp_path / "empty", site):
        sync_site(store, "clinic", state)
    assert ["lost" in case for case in fedids.cases(tmp_path)] == [False]


def test_verdict_survives_a_site_that_restores_an_older_backup(tmp_path, store, site):
    fedids.backup(site, tmp_path / "backup")
    [case] = fedids.cases(site)
    fedids.verdict(site, case["id"], "infected", note="Seen.", finding=case["findings"][0]["id"])
    for state in (site, tmp_path / "backup", tmp_path / "backup"):
        sync_site(store, "clinic", state)
    current, kept = (fedids.case(tmp_path, found["id"]) for found in fedids.cases(tmp_path))
    assert (current["id"], current["state"], current["verdicts"]) == (case["id"], "open", [])
    assert (kept["lost"], kept["state"], kept["verdicts"][0]["note"]) == (True, "infected", "Seen.")


def list_blocked_devices(state):
    return [host for kind, host, _ in fedids.blocklist(state, site="clinic") if kind == "device"]


def test_blocklist_follows_an_infected_device_to_its_new_address(tmp_path, store):
    site, scan = tmp_path / "site", make_flows(60, 23, peer=get_host_address, start=60)

    def make_lease(address, number, start):
        mac = f"b8:27:eb:00:00:0{number}"
        return make_name_records(1, "host", None, device=address, start=start, log="dhcp", mac=mac)

    [alert] = detect_with_state(site, scan, name_records=make_lease(DEVICE, 1, 30))
    fedids.verdict(site, alert["case"], "infected")
    sync_site(store, "clinic", site)
    assert list_blocked_devices(tmp_path) == [DEVICE]
    for lease in (make_lease("192.168.1.6", 1, DAY), make_lease(DEVICE, 2, DAY + 60)):
        detect_with_state(site, scan.clear(), name_records=lease)
    sync_site(store, "clinic", site)
    assert list_blocked_devices(tmp_path) == ["192.168.1.6"]
    store.query("UPDATE sites SET reported = reported - ?", (DAY,))
    assert list_blocked_devices(tmp_path) == []
