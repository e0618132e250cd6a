from contextlib import closing

import pytest

import fedids
from fedids_detection.times import DAY
from support.cases import list_row_titles
from support.traffic import (
    DEVICE,
    detect_alerts,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_sensor,
)


def test_name_survives_commits_and_retention(open_session, tmp_path):
    with closing((sensor := make_sensor(state=tmp_path)).store):
        detect_alerts(make_healthy_flows(3), sensor=sensor)
        session = open_session(tmp_path)
        assert session.post("/devices/1", data={"name": " Küche  2 "}).ok
        detect_alerts(make_healthy_flows(40, device="192.168.1.6", start=3 * DAY), sensor=sensor)
        detect_alerts(make_flows(60, 2323, peer=get_host_address, start=43 * DAY), sensor=sensor)
    assert list_row_titles(session.get("/devices")) == ["Küche 2", "192.168.1.6"]
    assert list_row_titles(session.get("/devices?state=learning")) == ["Küche 2"]
    assert [case["name"] for case in fedids.cases(tmp_path, device="küche")] == ["Küche 2"]
    session.post("/devices/1", data={"name": ""})
    assert list_row_titles(session.get("/")) == [DEVICE]


@pytest.mark.parametrize(
    "form", [{"name": "\x1b[2J"}, {"merge": "x"}, {"merge": 10**30}, {"merge": 1}, {"merge": 999}]
)
def test_invalid_edit_changes_nothing(session, state, form):
    devices = fedids.devices(state)
    assert session.post("/devices/1", data=form).status_code == 400
    assert fedids.devices(state) == devices


def test_page_says_where_a_signal_cannot_work(session, state):
    device = fedids.device(state, "air-monitor")
    assert device["limitations"][0] in session.get(f"/devices/{device['id']}").text
    assert list_row_titles(session.get("/devices?state=new")) == ["air-monitor"]
