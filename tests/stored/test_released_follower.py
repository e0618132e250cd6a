"""`detect --follow`, stopped with one scan reported and 30 of the 50 hosts of another seen."""

import json
import signal
from pathlib import Path

from support.stack import wait_until

FIXTURE = "v1/follower"
MODEL = Path(__file__).parent / "v1/default.fedids"
HALF_SEEN, NEW = "192.168.1.12", "192.168.1.13"


def test_the_follower_neither_repeats_nor_loses_an_alert(stored):
    log, state, scores = (stored.directory / name for name in ("conn.log", "state", "scores.jsonl"))
    saved = state / "watch.json"  # it knows a log by its absolute path
    saved.write_text(saved.read_text().replace('"/var/log/zeek/conn.log"', json.dumps(str(log))))
    rest = (stored.directory / "rest.log").read_text()
    with log.open("a") as file:
        file.write(rest)

    follower = stored.run("detect", MODEL, log, "--follow", "--state", state, "--scores", scores)
    follower.wait_for_output(NEW)
    uids = [row.split("\t")[1] for row in rest.splitlines()]
    wait_until(lambda: uids[-1] in scores.read_text())
    follower.send_signal(signal.SIGTERM)
    assert follower.wait() == 0

    alerts = [json.loads(line) for line in follower.output.splitlines() if line.startswith("{")]
    scans = [alert["src_ip"] for alert in alerts if alert["fedids"]["signal"] == "scan"]
    assert scans == [HALF_SEEN, NEW]
    assert [json.loads(line)["uid"] for line in scores.read_text().splitlines()] == uids
