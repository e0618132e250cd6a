"""The diagnosis of a wrong clock at a site."""

from datetime import UTC, datetime, timedelta

import pytest

from fedids_client import identity
from fedids_client.identity import Identity, SiteRejectedError
from support.stack import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.start_server()
        yield stack


def make_identity(stack, directory):
    return Identity(directory, None, (stack.state_directory / "join.token").read_text())


def shift_clock(monkeypatch, years):
    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=UTC):
            return datetime.now(tz) + timedelta(days=365 * years)

    monkeypatch.setattr(identity, "datetime", ShiftedDatetime)


@pytest.mark.parametrize(("years", "is_wrong"), [(-50, True), (0, False), (40, True)])
def test_clock_outside_authority_validity_is_named(stack, tmp_path, monkeypatch, years, is_wrong):
    shift_clock(monkeypatch, years)
    error = make_identity(stack, tmp_path).find_clock_error()
    assert ("clock is too far off" in str(error)) == is_wrong


def test_clock_beyond_new_certificate_is_named(stack, tmp_path, monkeypatch):
    shift_clock(monkeypatch, 2)
    with pytest.raises(SiteRejectedError, match="clock is too far off"):
        make_identity(stack, tmp_path).ensure_credentials(stack.address)
    with pytest.raises(SiteRejectedError, match="this machine's clock shows"):
        Identity(tmp_path, None, None).ensure_credentials(stack.address)
