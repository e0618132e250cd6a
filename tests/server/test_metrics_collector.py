import pytest
from prometheus_client import CollectorRegistry

from fedids_server.metrics import MAX_LABELLED_SITES, ServerCollector
from fedids_server.status import RoundRecord, ServerStatus


@pytest.fixture
def status():
    return ServerStatus()


@pytest.fixture
def get_value(status):
    registry = CollectorRegistry()
    registry.register(ServerCollector(status))
    return lambda name, **labels: registry.get_sample_value(f"fedids_{name}", labels)


def test_counters_start_at_zero(get_value):
    assert get_value("refused_total", reason="non_finite") == 0
    assert get_value("models_total", outcome="withheld") == 0


def test_unknown_gauges_are_absent(get_value):
    for name in ("loss", "accuracy_ratio", "privacy_epsilon", "checkpoint_timestamp_seconds"):
        assert get_value(name) is None


def test_zero_epsilon_is_exported(status, get_value):
    status.epsilon = 0.0
    assert get_value("privacy_epsilon") == 0


def test_last_round_is_exported(status, get_value):
    status.last_round = RoundRecord(1, ["a", "b", "c"], ["a"], 0.25, {"train": 2.0})
    assert get_value("loss") == 0.25
    assert get_value("round_sites", outcome="dropped") == 2
    assert get_value("round_duration_seconds", phase="train") == 2


def test_sites_beyond_limit_are_counted_but_not_labelled(status, get_value):
    for index in range(MAX_LABELLED_SITES + 1):
        status.get_site(f"{index:04}").connected = True
    assert get_value("sites_connected") == MAX_LABELLED_SITES + 1
    assert get_value("site_connected", site=f"{MAX_LABELLED_SITES - 1:04}") == 1
    assert get_value("site_connected", site=f"{MAX_LABELLED_SITES:04}") is None
