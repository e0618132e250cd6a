"""The server's list of confirmed controllers."""

import time

import pytest

from fedids_base.errors import FedidsError
from fedids_common.intel import CONTROLLER_TTL_SECONDS, MAX_CONTROLLERS_PER_SITE
from fedids_server.sharing.controllers import ControllerStore


def get_published(store):
    return {entry.peer: entry.sites for entry in store.published.entries}


@pytest.fixture
def store(tmp_path):
    store = ControllerStore(tmp_path / "list", "ab")
    store.set_claims("a", {"203.0.113.9": 1e12, "c2.evil.com": 60, "evil.net": 60})
    store.set_claims("b", {"203.0.113.9": 60})
    store.update_withdrawals(["evil.net"], [])
    return store


def test_withdrawn_controller_is_not_published(store):
    assert get_published(store) == {"203.0.113.9": 2, "c2.evil.com": 1}


def test_restart_drops_claims_of_former_members(store, tmp_path):
    assert get_published(ControllerStore(tmp_path / "list", "b")) == {"203.0.113.9": 1}


def test_withdrawal_survives_restart_and_new_claims_until_restored(store, tmp_path):
    store = ControllerStore(tmp_path / "list", "ab")
    store.set_claims("b", {"evil.net": 60})
    assert get_published(store) == {"203.0.113.9": 1, "c2.evil.com": 1}
    store.update_withdrawals([], ["evil.net"])
    assert get_published(store)["evil.net"] == 2


def test_withdrawing_unknown_controller_raises_error(store):
    with pytest.raises(FedidsError, match="No site has shared"):
        store.update_withdrawals(["evil.org"], [])


@pytest.mark.parametrize(
    ("delay", "expected"), [(61, {"203.0.113.9": 1}), (CONTROLLER_TTL_SECONDS + 1, {})]
)
def test_claims_expire(store, monkeypatch, delay, expected):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + delay)
    store.expire()
    assert get_published(store) == expected


def test_only_single_public_hosts_are_accepted(tmp_path):
    store = ControllerStore(tmp_path / "list", "a")
    bad = "10.0.0.1", "203.0.113.0/24", "*.evil.com", "com", "fe80::1", "a.com\n", "[b]x.com", ""
    store.set_claims("a", dict.fromkeys(bad, 60) | {"nan.example": float("nan")})
    assert get_published(store) == {}


def test_claims_of_one_site_are_limited(tmp_path):
    store = ControllerStore(tmp_path / "list", "a")
    store.set_claims("a", {f"{n}.evil.com": 60 for n in range(5000)})
    assert len(get_published(store)) == MAX_CONTROLLERS_PER_SITE
