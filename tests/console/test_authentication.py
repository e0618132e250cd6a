import pytest

import fedids
from fedids_console.app import create_app
from fedids_console.authentication import RequestAuthenticator


def test_request_without_secret_is_refused(session, state, camera):
    case = f"/cases/{camera['id']}"
    session.cookies.clear()
    for path in (
        "/",
        "/?token=",
        "/?token=é",
        case,
        f"{case}/flows.csv",
        "/devices/1",
        "/status-bar",
        "/cases.csv",
        "/suppressions",
    ):
        response = session.get(path)
        assert response.status_code == 403
        assert "Open the link" in response.text
    assert session.post("/devices/1", data={"name": "mine"}).status_code == 403
    assert fedids.cases(state)[0] == camera


def test_two_consoles_have_their_own_secrets_and_cookies(open_session, state):
    one, other = open_session(state), open_session(state)
    assert one.cookies.keys() != other.cookies.keys()
    other.cookies.clear()
    assert other.get(one.link.removeprefix(one.origin)).status_code == 403


@pytest.mark.parametrize("origin", [None, "null", "http://other.example", "http://127.0.0.1:1"])
def test_post_from_another_origin_is_refused(session, state, camera, origin):
    path = f"/devices/{camera['device_id']}"
    assert session.post(path, data={"name": "x"}, headers={"Origin": origin}).status_code == 403
    assert fedids.cases(state)[0] == camera
    assert session.post(path, data={"name": "x"}).ok


@pytest.mark.parametrize(
    ("host", "on_loopback", "on_the_network"),
    [
        ("localhost:9000", True, True),
        ("[::1]:8470", True, True),
        ("Sensor:8470", True, True),
        ("192.0.2.1:8470", False, True),
        ("other.example:8470", False, False),
        ("127.0.0.1.other.example", False, False),
        ("[", False, False),
    ],
)
def test_foreign_host_header_is_refused(tmp_path, host, on_loopback, on_the_network):
    for is_loopback_only, is_admitted in ((True, on_loopback), (False, on_the_network)):
        client = create_app(
            tmp_path, RequestAuthenticator("secret", ["sensor"], is_loopback_only)
        ).test_client()
        response = client.get("/?token=secret", headers={"Host": host})
        assert response.status_code == (303 if is_admitted else 403)
