"""Helpers for the tests that open what earlier releases stored."""

import json
import sqlite3
from contextlib import closing

STORED_LOG_DIRECTORY = "/var/log/zeek"


def restart_client(stack, name, *arguments):
    """Start a client without a token, so that only its stored identity can admit it."""
    paths = "--state", stack.directory / name, "--data", stack.get_data_path(name)
    return stack.run("client", "--server", stack.address, *paths, *arguments)


def read_last_round(stack):
    return json.loads((stack.state_directory / "rounds.jsonl").read_text().splitlines()[-1])


def relocate_logs(state_directory, log_directory):
    """Rewrite the absolute log paths in a version 1 sensor store to `log_directory`."""
    with closing(sqlite3.connect(state_directory / "sensor.sqlite")) as database, database:
        database.execute(
            "UPDATE memory SET value = CAST(replace(value, ?, ?) AS BLOB) WHERE key = 'sensor'",
            (STORED_LOG_DIRECTORY, str(log_directory)),
        )


def parse_alerts(process):
    events = [json.loads(line) for line in process.output.splitlines() if line.startswith("{")]
    return [event for event in events if event["event_type"] == "alert"]
