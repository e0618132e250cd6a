import json
import re
import subprocess
import sys

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_labelled_log
from support.cases import start_process
from support.monitoring import (
    DEPLOY,
    ROOT,
    find_free_port,
    get_url,
    load_panel_queries,
    require_tool,
    run_prometheus,
    wait_until,
)
from support.traffic import DEVICE, format_zeek_log, get_host_address, make_flows

SCAN = make_flows(60, 2323, 0.25, peer=get_host_address)


def test_detect_writes_alerts_scores_and_summary_without_torch(model_file, tmp_path, fedids):
    write_labelled_log(SCAN, tmp_path / "conn.log")
    arguments = ["detect", model_file, "conn.log", "--scores", "scores.json"]
    command = [sys.executable, "-X", "importtime", "-m", "fedids", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "onnxruntime" in result.stderr
    assert not re.search(r"\| +(torch|pandas)$", result.stderr, re.MULTILINE)
    alert = json.loads(result.stdout.splitlines()[-1])
    assert alert["timestamp"] == "2023-11-15T00:00:12.250000+0000"
    keys = "event_type", "src_ip", "src_port", "dest_ip", "dest_port", "proto"
    assert [alert[key] for key in keys] == [
        "alert",
        DEVICE,
        40049,
        get_host_address(49),
        2323,
        "TCP",
    ]
    assert " ".join(alert["alert"]) == "action gid signature_id rev signature category severity"
    assert re.search(rf"{DEVICE} .*scan", result.stderr)
    assert len((tmp_path / "scores.json").read_text().splitlines()) == 60

    assert "exists already" in fedids(*arguments, ok=False).stderr
    piped = fedids("detect", model_file, "-", input=(tmp_path / "conn.log").read_text())
    assert piped.stdout == result.stdout


def test_model_from_clean_flows_detects_in_eve_log(model_file, tmp_path, fedids):
    event = {"timestamp": "2024-01-01T00:00:00+0000", "event_type": "flow", "proto": "TCP"}
    event |= {"src_ip": DEVICE, "src_port": 40000, "dest_port": 61000}
    events = (
        event
        | {
            "dest_ip": get_host_address(n),
            "flow": {"start": f"2024-01-01T00:{n:02}:00+0000", **counts},
        }
        for n in range(20)
        for counts in [{"pkts_toserver": 90_000, "pkts_toclient": 1}]
    )
    (tmp_path / "eve.json").write_text("\n".join(map(json.dumps, events)))
    assert "history, which a log lacks" in fedids("detect", model_file, "eve.json").stderr

    clean = generate_flows(2000, seed=0).filter(label="benign").drop("label", "family")
    clean.write_csv(tmp_path / "clean.csv")
    options = "--clean all --features basic --clients 2 --transport inprocess --out clean"
    fedids("train", "clean.csv", *options.split())
    alert = json.loads(fedids("detect", "clean/model.fedids", "eve.json").stdout)["fedids"]
    assert (alert["signal"], alert["score"]) == ("beacon", None)
    assert "high packets sent" in alert["features"]


def test_follow_resumes_and_prometheus_answers_every_panel(model_file, tmp_path):
    (header, rows), port = format_zeek_log(SCAN, tmp_path), find_free_port()
    (tmp_path / "conn.log").write_bytes(header + b"".join(rows[:30]))
    arguments = model_file, "conn.log", "--follow", "--scores", "-", "--metrics", port
    with run_prometheus(tmp_path, {"client": [port]}) as query_metric:
        with start_process(tmp_path, "detect", *arguments) as (process, read_lines):
            wait_until(lambda: len(read_lines()) >= 30)
            process.terminate()
            assert process.wait(20) == 0
        with (tmp_path / "conn.log").open("ab") as log:
            log.writelines(rows[30:])
        with start_process(tmp_path, "detect", *arguments) as (process, read_lines):
            wait_until(lambda: query_metric('fedids_detect_alerts_total{signal="scan"} == 1'))
            assert [line["uid"] for line in read_lines() if "ts" in line] == SCAN["uid"].to_list()
            for _, query in load_panel_queries("sensors"):
                wait_until(lambda q=query: query_metric(q["expr"]), 20)
            rules = (DEPLOY / "prometheus/rules/detection.yml").read_text()
            assert all(map(query_metric, re.findall(r"fedids_detect_\w+", rules)))
            page = get_url(f"http://127.0.0.1:{port}/metrics").text
    manual = (ROOT / "docs/detection.md").read_text()
    assert not [name for name in re.findall(r"# TYPE (fedids_\w+)", page) if name not in manual]
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


def test_prometheus_rules_fire_only_when_expected():
    cases = ROOT / "tests/detection/alerts.yml"
    subprocess.run([require_tool("promtool", "prometheus"), "test", "rules", cases], check=True)
