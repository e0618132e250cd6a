import logging
import subprocess
import sys

import pytest
import requests

import fedids
from fedids_console.certificate import ensure_certificate
from fedids_console.server import serve_console, serve_embedded_console
from support.cases import ConsoleSession
from support.monitoring import hosts  # noqa: F401
from support.stack import find_free_port

TLS_CHECK = """
import socket, sys, pathlib, requests
from fedids_console.server import serve_console

state, session = pathlib.Path(sys.argv[1]), requests.Session()
session.trust_env, session.verify = False, str(state / "console.pem")
with serve_console(state, "10.77.0.1:0", "") as link:
    with socket.create_connection(("10.77.0.1", int(link.split(":")[2].split("/")[0]))):
        response = session.get(link, timeout=20)  # beside a connection that never shakes hands
    print(link[:6], response.status_code, [cookie.secure for cookie in session.cookies])
"""


def test_console_beyond_loopback_uses_tls(hosts, tmp_path):  # noqa: F811
    command = [*hosts[0], sys.executable, "-c", TLS_CHECK, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("https: 200 [True]\n", "")
    assert (tmp_path / "console.pem").stat().st_mode & 0o777 == 0o600


def test_certificate_is_kept_until_its_host_changes(tmp_path):
    path = tmp_path / "console.pem"
    first = ensure_certificate(path, "ids.example")
    assert ensure_certificate(path, "ids.example") == first
    assert ensure_certificate(path, "other.example") != first
    path.write_text(path.read_text().partition("-----BEGIN PRIVATE")[0])
    with pytest.raises(fedids.FedidsError, match="a certificate and its unencrypted key"):
        ensure_certificate(path, "ids.example")


def test_secret_stays_out_of_the_journal(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JOURNAL_STREAM", "8:1")
    with caplog.at_level(logging.INFO, "fedids_console"), serve_embedded_console(tmp_path, "0"):
        assert ConsoleSession((tmp_path / "console.link").read_text().strip()).get("/").ok
    assert "console.link" in caplog.text
    assert "token" not in caplog.text


@pytest.mark.parametrize("url", ["ids.example", "https://", "https://a/path", "ftp://a:1"])
def test_invalid_public_url_is_refused(tmp_path, url):
    with pytest.raises(fedids.FedidsError, match="--console-url must be"):
        serve_console(tmp_path, "0", "", public_url=url).__enter__()


@pytest.mark.parametrize(("host", "is_secure"), [("ids.example", True), ("localhost:9000", False)])
def test_cookie_is_secure_behind_a_tls_proxy(tmp_path, host, is_secure):
    port = find_free_port()
    with (
        serve_console(tmp_path, str(port), "", public_url="https://ids.example") as link,
        requests.Session() as session,
    ):
        session.trust_env = False
        url = link.replace("https://ids.example", f"http://127.0.0.1:{port}")
        response = session.get(url, headers={"Host": host}, allow_redirects=False, timeout=20)
    assert ("; Secure" in response.headers["Set-Cookie"]) == is_secure
