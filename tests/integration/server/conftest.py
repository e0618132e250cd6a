"""Fixtures for the tests of a real server process."""

import pytest

from support.sites import FakeSite


@pytest.fixture
def connect_fake_site(stack):
    sites = []

    def connect_site(name, **options):
        sites.append(FakeSite(stack, name, **options))
        return sites[-1]

    yield connect_site
    for site in sites:
        site.close()
