import re
import time
from datetime import UTC, datetime

import pytest

import fedids
from fedids_detection.intel.export import set_sharing_enabled
from fedids_detection.intel.feed import save_controllers
from fedids_detection.times import DAY
from support.cases import detect_with_state, list_row_titles
from support.traffic import get_host_address, make_flows

CAMERA, RECORDER, PLUG, THERMOSTAT = "Lobby camera", "Video recorder", "plug-kitchen", "thermostat"
CONTROLLER = "203.0.113.66"


def post_verdict(session, case_id, **form):
    page = session.get(f"/cases/{case_id}").text
    hidden = dict(re.findall(r'name="(revision|state)" value="(.*?)"', page))
    return session.post(f"/cases/{case_id}", data=hidden | form)


def format_date(days_ago):
    return f"{datetime.fromtimestamp(time.time() - days_ago * DAY, UTC):%Y-%m-%d}"


def test_cases_are_listed_by_severity_and_filtered(session):
    for query, expected in {
        "": [CAMERA, PLUG, RECORDER],
        "state=harmless": [THERMOSTAT],
        "device=LOBBY": [CAMERA],
        "device=espressif": [PLUG],
        "device=192.168.1.23": [RECORDER],
        "device=192.168.1.2": [],
        "device=%25": [],
        "peer=+203.0.113.66+": [CAMERA, RECORDER],
        "peer=203.0.113.6": [],
        "peer=192.0.2.9": [CAMERA],
        "peer=Energy-Reports.example&state=all": [THERMOSTAT],
        f"until={time.time() - DAY}&state=all": [CAMERA, THERMOSTAT],
        f"since={format_date(1)}&device=plug": [PLUG],
        f"since={format_date(-1)}": [],
        "page=99": [CAMERA, PLUG, RECORDER],
    }.items():
        assert list_row_titles(session.get(f"/?{query}")) == expected, query


def test_invalid_parameters_are_explained(session, camera):
    assert "That is not a time" in session.get("/?since=soon").text
    assert "There is no status" in session.get("/?state=x").text
    assert "names no revision" in post_verdict(session, camera["id"], revision="x").text
    assert "No case is selected" in session.post("/", data={"verdict": "harmless"}).text
    for path in ("/cases/none", "/cases/none/flows.csv", "/devices/999", f"/devices/{10**30}"):
        assert session.get(path).status_code == 404


def test_pagination_loses_no_row(open_session, tmp_path):
    scans = (
        make_flows(55, 2323, peer=get_host_address, device=f"10.0.0.{n}") for n in range(1, 61)
    )
    detect_with_state(tmp_path, *scans)
    session = open_session(tmp_path)
    for path in ("/", "/devices"):
        first, second = (list_row_titles(session.get(f"{path}?page={n}")) for n in (1, 2))
        assert (len(first), len(second), len({*first, *second})) == (50, 10, 60)


def test_refused_verdict_keeps_its_note(session, state, camera):
    response = post_verdict(session, camera["id"], revision=1, verdict="harmless", note="my note")
    assert (response.status_code, "my note" in response.text) == (409, True)
    assert (
        post_verdict(session, camera["id"], verdict="harmless", note="x" * 2001).status_code == 400
    )
    assert fedids.case(state, camera["id"])["verdicts"] == []


def test_one_stale_case_refuses_the_whole_selection(session, state):
    first, second, _ = cases = fedids.cases(state, status="open")
    selection = [f"{second['id']}:{second['revision']}", f"{first['id']}:1"]
    assert session.post("/", data={"case": selection, "verdict": "harmless"}).status_code == 409
    assert fedids.cases(state, status="open") == cases


def test_hosts_are_shared_only_with_consent_and_on_request(session, state, store, camera):
    def post_and_get_shared(**form):
        status_code = post_verdict(session, camera["id"], **form).status_code
        return status_code, fedids.case(state, camera["id"])["shared"]

    assert (
        "This site does not share" in post_verdict(session, camera["id"], verdict="infected").text
    )
    assert post_and_get_shared(share="yes", host=CONTROLLER) == (400, [])
    set_sharing_enabled(store, True)
    assert post_and_get_shared(verdict="infected", host=CONTROLLER) == (200, [])
    assert post_and_get_shared(share="yes", host=CONTROLLER, revision=1) == (409, [])
    assert post_and_get_shared(share="yes", host="10.0.0.1") == (400, [])
    assert post_and_get_shared(share="yes", host=[CONTROLLER, ""]) == (200, [CONTROLLER])
    assert post_and_get_shared(add_note="yes", note="Unplugged.") == (200, [CONTROLLER])
    assert post_and_get_shared(withdraw="yes") == (200, [])


def test_case_shows_what_the_federation_knows(session, store, camera):
    save_controllers(store, [(CONTROLLER, 2, time.time() + DAY)])
    assert f"2 sites have confirmed {CONTROLLER}" in session.get(f"/cases/{camera['id']}").text


def test_case_of_forged_sources_can_be_decided(open_session, tmp_path):
    forged = make_flows(5000, 80, 0.001, device=lambda n: f"{20 + n % 70}.{n % 251}.0.9")
    [alert] = detect_with_state(tmp_path, forged)
    session = open_session(tmp_path)
    assert list_row_titles(session.get("/")) == ["Forged sources"]
    assert "Found harmless" in post_verdict(session, alert["case"], verdict="harmless").text
    assert list_row_titles(session.get("/suppressions")) == ["Forged sources"]


def test_empty_directory_shows_instructions_and_stays_empty(open_session, tmp_path):
    session = open_session(tmp_path)
    for path in ("/", "/devices", "/sensor"):
        assert f"fedids detect /opt/zeek/logs --state {tmp_path}" in session.get(path).text
    assert not any(tmp_path.iterdir())


def test_pages_are_served_during_a_write(session, store):
    with store.transaction() as db:
        db.execute("UPDATE cases SET state = 'infected'")
        assert list_row_titles(session.get("/", timeout=20)) == [CAMERA, PLUG, RECORDER]


@pytest.mark.parametrize("log", ["infected/simda", "iot23/captures/CTU-IoT-Malware-Capture-44-1"])
def test_pages_of_a_real_infection_open(real_data, open_session, tmp_path, log):
    fedids.detect(real_data / log, state=tmp_path)
    session, cases = open_session(tmp_path), fedids.cases(tmp_path)
    assert cases
    for case in cases:
        assert case["findings"][0]["signal"] in session.get(f"/cases/{case['id']}").text
        assert case["id"] in session.get(f"/devices/{case['device_id']}").text
