import json
import resource
import subprocess

from fedids_detection.cases import outbox
from fedids_detection.times import DAY
from fedids_flows.writing import write_labelled_log
from support.monitoring import FEDIDS
from support.traffic import detect_alerts, get_host_address, make_flows, make_sensor, merge_flows

SCANS = merge_flows(
    *(make_flows(60, 23, peer=get_host_address, device=f"10.0.0.{n}", start=n) for n in range(3))
)


def test_rate_limit_delays_alerts_and_prints_the_most_severe_first(monkeypatch):
    monkeypatch.setattr(outbox, "BURST_SIZE", 3)
    sensor, lines = make_sensor(), []
    detect_alerts(merge_flows(make_flows(20, 4444, 60, start=-DAY), SCANS), sensor=sensor)
    sensor.store.query("UPDATE findings SET printed = 0")
    limited = outbox.Outbox(sensor.store, lines.append, rate_limited=True)
    limited.flush()
    assert (len(lines), limited.delayed_count) == (3, 1)
    monkeypatch.setattr(outbox, "ALERTS_PER_SECOND", 1e9)
    limited.flush()
    assert [json.loads(line)["fedids"]["signal"] for line in lines] == [*["scan"] * 3, "callback"]


def test_closed_or_full_output_loses_and_truncates_no_alert(tmp_path):
    write_labelled_log(SCANS, tmp_path / "conn.log")
    command, limit = [*FEDIDS, "detect", "conn.log", "--state", "s"], 10**6
    (output := tmp_path / "alerts.json").write_text("\n" * (limit - 2500))

    def run_command(command, **options):
        with output.open("a") as file:
            return subprocess.run(
                command, cwd=tmp_path, stdout=file, stderr=subprocess.PIPE, text=True, **options
            )

    assert "is closed" in run_command(["sh", "-c", '"$@" >&-', "sh", *command]).stderr
    full = run_command(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert "Cannot write to standard output" in full.stderr
    assert run_command(command).returncode == 0
    alerts = [json.loads(line) for line in output.read_text().split("\n") if line]
    assert [alert["src_ip"] for alert in alerts] == ["10.0.0.0", "10.0.0.1", "10.0.0.2"]
