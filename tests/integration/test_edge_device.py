"""The command of the systemd unit, run in a separate network namespace from the server."""

import os
import re
import shlex
import subprocess
from string import Template

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows
from support.monitoring import DEPLOY, FEDIDS, run_in_background, wait_until

UNIT = (DEPLOY / "systemd/fedids-client.service").read_text()
EXECUTABLE = "/opt/fedids/bin/fedids"


def test_client_joins_from_other_host_and_keeps_identity_after_restart(hosts, tmp_path):
    server_host, client_host = hosts
    write_flows(generate_flows(2000, 1), tmp_path / "flows.csv")
    directories = {"STATE_DIRECTORY": tmp_path / "site", "CREDENTIALS_DIRECTORY": tmp_path}
    arguments = Template(re.search(rf"ExecStart={EXECUTABLE}(.*)", UNIT)[1]).substitute(directories)
    env = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd/client.env").read_text(), re.M))
    env |= {"FEDIDS_SERVER": "10.77.0.1:50051", "FEDIDS_DATA": "flows.csv"}
    assert env["FEDIDS_WATCH"].endswith("conn.log")
    env["FEDIDS_WATCH"] = "conn.log"
    env |= {"FEDIDS_MAX_ROWS": "300", "FEDIDS_ENGINE": "plain"}
    client_log, server_log = tmp_path / "site.log", tmp_path / "server.log"
    server_command = [*server_host, *FEDIDS, "server", "--clients=1", "--rounds=2"]
    server_command += ["--token-file=token"]

    def run_client():
        command = [*client_host, *FEDIDS, *shlex.split(arguments)]
        return run_in_background(command, client_log, cwd=tmp_path, env=os.environ | env)

    with run_in_background(server_command, server_log, cwd=tmp_path):
        wait_until((tmp_path / "token").exists)
        with run_client() as client:
            wait_until((tmp_path / "site/model.fedids").exists)
            assert not subprocess.check_output(
                [*client_host, "ss", "-H", "--listening", "--tcp", "--udp"]
            )
            client.terminate()
            assert client.wait(10) in (0, 143)
    assert 0 < int(re.search(r"Round 1: (\d+) rows", client_log.read_text())[1]) <= 300

    (tmp_path / "token").unlink()
    with run_client():
        wait_until(lambda: "waiting for it" in client_log.read_text())
        with run_in_background(server_command, server_log, cwd=tmp_path):
            wait_until(lambda: client_log.read_text().count("Connected to") == 2)
    assert len(set(re.findall(r"Connected to \S+ as (\S+)", client_log.read_text()))) == 1
