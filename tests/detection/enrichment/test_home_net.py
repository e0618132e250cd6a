"""Which addresses are the site's own."""

import polars as pl
import pytest

from support.traffic import (
    ANSWERED,
    detect_alerts,
    detect_signals,
    get_host_address,
    make_flows,
    merge_flows,
)

get_own_address = "192.0.2.{}".format
PROBES = make_flows(
    600, 23, device=lambda n: f"{20 + n // 60}.1.1.1", peer=lambda n: get_own_address(n % 60)
)


def detect_devices(table, **options):
    return [alert["fedids"]["device"] for alert in detect_alerts(table, **options)]


@pytest.mark.parametrize("batch", [40, 10**6])
def test_traffic_shows_which_public_network_is_own(batch, caplog):
    device_flows = make_flows(60, 23, device=get_own_address(66), peer=get_host_address, start=700)
    assert detect_devices(
        merge_flows(PROBES[::-1].with_columns(pl.col("ts").shuffle(1)), device_flows),
        batch_size=batch,
    ) == [get_own_address(66)]
    assert "192.0.2.0/24 is the site's own" in caplog.text


def test_log_marks_or_home_net_identify_lone_scanner(caplog):
    assert not detect_devices(PROBES.head(60).with_columns(local_orig=False, local_resp=True))
    assert not detect_devices(PROBES.head(60), home=["192.0.2.0/24"])
    assert not caplog.text
    assert detect_devices(PROBES.head(60))
    assert "give --home-net" in caplog.text


def test_home_net_warns_about_what_it_excludes(caplog):
    home = {"home": ["192.0.2.0/24"]}
    assert detect_devices(make_flows(60, 23, peer=get_host_address), **home) == ["192.168.1.5"]
    assert "192.168.1.5 is outside --home-net" in caplog.text
    ipv6_scan = make_flows(60, 23, device="2001:db8:1::5", peer="2001:db8:{0}0::1".format)
    assert detect_devices(ipv6_scan, **home) == ["2001:db8:1::5"]
    assert not detect_devices(
        make_flows(60, 23, device="203.0.113.1", peer=get_host_address), **home
    )
    assert "add it to --home-net" in caplog.text


def test_ipv6_neighbour_is_local():
    assert not detect_signals(
        make_flows(60, 6053, 60, device="2001:db8::2", peer="2001:db8::3", like=ANSWERED)
    )
