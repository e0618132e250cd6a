import time
from dataclasses import replace

import pytest

from fedids_base.files import lock_state_directory
from fedids_console.status import get_sensor_status
from fedids_detection.health import ServerLink, read_health


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "Watching"),
        ({"noted": 0}, "The sensor is silent"),
        ({"running": False}, "The sensor has stopped"),
        ({"newest": None}, "No flows yet"),
        ({"newest": 1}, "The log is stale"),
        ({"newest": 1, "backlog": 10**6}, "Catching up"),
        ({"link": ServerLink("server:1", "north", False)}, "The server is away"),
    ],
)
def test_status_summarizes_health(state, store, changes, expected):
    healthy = {"running": True, "following": True, "noted": time.time(), "newest": time.time()}
    health = replace(read_health(store), **healthy | changes)
    with lock_state_directory(state):
        assert get_sensor_status(health, store.path).summary == expected
