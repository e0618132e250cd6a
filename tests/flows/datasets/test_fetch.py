import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fedids_base.errors import FedidsError
from fedids_flows.datasets.fetch import CAPTURES, fetch_capture
from fedids_flows.reading import read_flows


@pytest.fixture
def publisher(zeek_log, monkeypatch):
    """Run a loopback HTTP server, whose behaviour depends on the URL's first path segment."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            mode = self.path.split("/")[1]
            body = b"<html>Sign in</html>" if mode == "page" else zeek_log.encode()
            extra = {"short": 50, "huge": 1 << 30}.get(mode, 0)
            self.send_response(404 if mode == "gone" else 200)
            self.send_header("Content-Length", str(len(body) + extra))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_fetch_downloads_missing_captures_and_prints_credit(
    fedids, publisher, write_file, tmp_path
):
    url, requests = publisher
    existing = write_file("mine", f"iot/{CAPTURES[0]}/conn.log.labeled")
    process = fedids("data", "fetch", "--out", "iot", "--base-url", f"{url}/ok")
    assert "zenodo.4743746" in process.stderr
    assert "/ok/CTU-Honeypot-Capture-7-1/Somfy-01/bro/conn.log.labeled" in requests
    assert (len(requests), existing.read_text()) == (7, "mine")
    assert read_flows([tmp_path / "iot" / name for name in CAPTURES[1:]]).height == 1400


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("gone", "Not Found"),
        ("short", "closed early"),
        ("page", "not a complete"),
        ("huge", "100 MiB"),
    ],
)
def test_failed_download_keeps_existing_file(mode, cause, publisher, write_file, tmp_path):
    path = write_file("old")
    with pytest.raises(FedidsError, match=cause):
        fetch_capture(CAPTURES[0], path, f"{publisher[0]}/{mode}", lambda *_: None)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
