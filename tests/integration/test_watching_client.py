from contextlib import ExitStack

import pytest

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_labelled_log
from support.cases import start_process
from support.monitoring import (
    find_free_port,
    wait_until,
)
from support.traffic import format_zeek_log, get_host_address, make_flows


@pytest.mark.timeout(180)
def test_client_detects_with_and_without_its_server(tmp_path):
    write_labelled_log(generate_flows(1500, seed=0), tmp_path / "past.log")
    address, token, live = (
        f"127.0.0.1:{find_free_port()}",
        tmp_path / "token",
        tmp_path / "conn.log",
    )
    server_options = f"--listen {address} --clients 1 --rounds 2 --token-file token".split()
    client_options = (
        f"--server {address} --token-file token --watch conn.log --engine plain".split()
    )

    def get_alert_model_version(device, read_lines):
        header, rows = format_zeek_log(
            make_flows(60, 2323, peer=get_host_address, device=device), tmp_path
        )
        with live.open("ab") as log:
            log.writelines([header, *rows])
        alerts = wait_until(lambda: [line for line in read_lines() if line["src_ip"] == device])
        return alerts[0]["fedids"]["model_version"]

    with ExitStack() as stack:
        with start_process(tmp_path, "server", *server_options):
            wait_until(token.exists)
        trainer = start_process(tmp_path, "client", *client_options, "--data", "past.log")
        client, read_lines = stack.enter_context(trainer)
        assert get_alert_model_version("10.0.0.1", read_lines) is None
        with start_process(tmp_path, "server", *server_options):
            wait_until(lambda: "Detecting with model 1" in (tmp_path / "client.err").read_text())
            assert get_alert_model_version("10.0.0.2", read_lines) == 1
        client.terminate()
        client.wait(20)
        client, read_lines = stack.enter_context(start_process(tmp_path, "client", *client_options))
        assert get_alert_model_version("10.0.0.3", read_lines) == 1
        assert [line["fedids"]["signal"] for line in read_lines()].count("scan") == 3

        live.unlink()
        live.write_text("ts,orig_pkts,resp_pkts\n1,2,3\n")
        wait_until(lambda: "Alerts need columns" in (tmp_path / "client.err").read_text())
        live.unlink()
        assert get_alert_model_version("10.0.0.4", read_lines) == 1
