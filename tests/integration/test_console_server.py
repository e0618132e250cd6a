import re
import socket
import subprocess
import sys

from fedids_console.server import serve_console
from fedids_flows.writing import write_labelled_log
from support.cases import ConsoleSession, start_process
from support.stack import find_free_port, wait_until
from support.traffic import get_host_address, make_flows

LINK = re.compile(r"http://127\.0\.0\.1:\d+/\?token=\S{32}")


def test_demo_is_labelled_synthetic_imports_no_torch_and_cleans_up(tmp_path):
    command = [
        sys.executable,
        *["-X", "importtime", "-m", "fedids", "console", "--demo", "--listen=0"],
    ]
    imports, temporary_directory = tmp_path / "imports", tmp_path / "temporary_directory"
    temporary_directory.mkdir()
    with (
        imports.open("w") as errors,
        subprocess.Popen(
            ["env", f"TMPDIR={temporary_directory}", *command],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as console,
    ):
        try:
            page = ConsoleSession(LINK.search(console.stdout.readline())[0]).get("/").text
        finally:
            console.terminate()
    assert "synthetic traffic" in page
    assert "Lobby camera" in page
    assert "flask" in imports.read_text()
    assert not re.search(r"\| +(torch|pandas)$", imports.read_text(), re.MULTILINE)
    assert not any(temporary_directory.iterdir())


def test_follower_serves_its_cases_and_status(tmp_path):
    (tmp_path / "conn.log").touch()
    arguments = "conn.log", "--follow", "--state", "site", "--console", 0
    with start_process(tmp_path, "detect", *arguments) as (sensor, read_alerts):
        session = ConsoleSession(
            wait_until(lambda: LINK.search((tmp_path / "detect.err").read_text()))[0]
        )
        wait_until(lambda: "waiting for its first flow" in session.get("/").text)
        write_labelled_log(make_flows(60, 2323, peer=get_host_address), tmp_path / "conn.log")
        assert wait_until(read_alerts)[0]["fedids"]["case"] in session.get("/").text
        wait_until(lambda: "The log is stale" in session.get("/sensor").text)
        sensor.terminate()
        assert sensor.wait(20) == 0
    with serve_console(tmp_path / "site", "0", "") as link:
        assert "The sensor has stopped" in ConsoleSession(link).get("/sensor").text


def test_client_shows_its_model_and_connection(stack, tmp_path):
    (log := tmp_path / "conn.log").touch()
    server = stack.start_server("--clients", 1, "--rounds", 1)
    site = stack.start_client(
        "north", "--watch", log, "--console", find_free_port(), "--engine", "plain"
    )
    site.wait_for_output("The console is at")
    session = ConsoleSession(LINK.search(site.output)[0])
    wait_until(lambda: re.search("(?s)>Model 1<.*>Connected<.*north", session.get("/sensor").text))
    server.kill()
    wait_until(lambda: ">Not connected<" in session.get("/sensor").text)


def test_invalid_options_are_explained(fedids):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = fedids("console", "--state", ".", "--listen", port, ok=False)
    assert "choose another with --listen" in result.stderr
    assert "There is no directory" in fedids("console", "--state", "typo", ok=False).stderr
    assert "needs --follow" in fedids("detect", "conn.log", "--console", 0, ok=False).stderr
