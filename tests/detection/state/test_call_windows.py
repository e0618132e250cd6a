import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids_common.features.conversation import FEATURES
from support.conversations import make_beacon, make_vendor_calls
from support.traffic import (
    ANSWERED,
    detect_alerts,
    make_flows,
    make_name_records,
    make_sensor,
    merge_flows,
)


def compute_features(flows, state=None, **options):
    sensor, parts = make_sensor(state=state), []
    sensor.on_features = parts.append
    detect_alerts(flows, sensor=sensor, **options)
    sensor.store.close()
    columns = "peer", "port", "total_calls"
    return pl.concat(part[*columns, *FEATURES] for part in parts).sort(columns) if parts else None


def make_queries(count, resolver, gap=7):
    return make_flows(count, 53, gap, peer=resolver, like=ANSWERED, proto="udp")


TRAFFIC = merge_flows(make_beacon(), make_vendor_calls(0)[:120], make_queries(30, "192.168.1.1"))


def test_features_do_not_depend_on_the_batch_size():
    assert_frame_equal(compute_features(TRAFFIC), compute_features(TRAFFIC, batch_size=47))


def test_features_of_several_days_do_not_depend_on_the_batch_size():
    calls = make_flows(24, 443, 10_000, start=1, like=ANSWERED)
    flows = merge_flows(calls, make_queries(12, "192.168.1.1", 20_000))
    assert_frame_equal(compute_features(flows), compute_features(flows, batch_size=5))


def test_features_survive_a_restart(tmp_path):
    parts = [compute_features(half, tmp_path) for half in (TRAFFIC[:70], TRAFFIC[70:])]
    assert_frame_equal(
        pl.concat(parts).sort("peer", "port", "total_calls"), compute_features(TRAFFIC)
    )


def test_features_ignore_the_columns_that_differ_between_flow_meters():
    other = make_beacon(orig_pkts=3, resp_pkts=2, history="ShA", service=None, orig_ip_bytes=9)
    assert_frame_equal(compute_features(make_beacon()), compute_features(other))


def test_unnamed_and_unknown_are_different_inputs():
    names = make_name_records(1, "api.vendor.com", "198.51.100.7")
    assert compute_features(make_beacon(5), name_records=names)["named", "unnamed"].row(0) == (0, 1)
    assert compute_features(make_beacon(5))["named", "unnamed"].row(0) == (0, 0)


def test_tls_log_alone_does_not_make_a_peer_unnamed():
    names = make_name_records(1, "api.vendor.com", "198.51.100.7", log="ssl")
    assert compute_features(make_beacon(5), name_records=names)["unnamed"].item() == 0


@pytest.mark.parametrize(("offset", "expected"), [(-1, 1), (-30, 0), (5, 0)])
def test_only_a_query_just_before_a_call_is_its_lookup(offset, expected):
    query = make_flows(1, 53, peer="192.168.1.1", start=100 + offset, like=ANSWERED, proto="udp")
    calls = make_flows(5, 443, 60, start=100, like=ANSWERED, duration=10.0)
    assert compute_features(merge_flows(query, calls))["first_lookup"].item() == expected


def test_pieces_of_one_connection_are_no_calls():
    assert compute_features(make_beacon(conn_state="OTH", history="Dd")) is None


@pytest.mark.parametrize(
    ("resolvers", "is_conversation"),
    [
        (["192.168.1.1", "203.0.113.53"], True),
        (["203.0.113.53"], False),
        (["192.168.1.1", "8.8.8.8"], False),
    ],
)
def test_dns_queries_count_only_if_they_bypass_the_usual_resolver(resolvers, is_conversation):
    flows = merge_flows(*(make_queries(9, resolver) for resolver in resolvers))
    assert (compute_features(flows) is not None) == is_conversation
