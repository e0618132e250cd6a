import pytest

import fedids
from fedids_client.intel_client import IntelClient
from fedids_client.site import Site
from fedids_common.intel import get_current_day
from fedids_detection.intel import export
from fedids_detection.times import DAY, HOUR
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.membership.authority import CertificateAuthority
from support.traffic import (
    ANSWERED,
    SERVER,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_name_records,
)

LATER = 5 * DAY
CALLS = make_flows(5, 6667, 60, start=LATER)


@pytest.fixture
def shared_site(site):
    site.detect(make_healthy_flows(), CALLS)
    assert site.record_verdict("infected", share=True)["shared"] == [SERVER]
    return site


def test_share_sends_the_controller_and_no_victim(site):
    scan = make_flows(80, 23, peer=get_host_address, start=LATER + 400)
    flood = make_flows(600, 80, 0.05, peer="192.0.2.1", start=LATER + 900)
    probes = make_flows(4, 80, 10, peer="192.0.2.1", start=LATER + 800)
    bursts = make_flows(
        5, 7000, 60, peer="192.0.2.2", start=LATER + 1000, orig_pkts=900, duration=2.0
    )
    site.detect(make_healthy_flows(), CALLS, scan, probes, flood, bursts, batch_size=50)
    assert site.record_verdict("infected")["shared"] == []
    case = site.record_verdict("infected", share=True)
    assert case["shared"] == case["shareable"] == [SERVER]


@pytest.mark.parametrize(
    ("name", "port", "day"),
    [
        ("api.vendor.com", 443, 3),
        ("api.vendor.com", 443, 5),
        ("api.vendor.com", 8886, 3),
        (None, 8883, 3),
        (None, 8886, 3),
    ],
)
def test_share_leaves_out_a_vendor_host(site, name, port, day):
    update = make_flows(4, port, HOUR, peer="192.0.2.10", like=ANSWERED, start=day * DAY)
    names = name and make_name_records(1, name, "192.0.2.10", start=day * DAY - 5)
    assert site.detect(make_healthy_flows(), update, CALLS, name_records=names) == [15, 15]
    assert site.record_verdict("infected", share=True)["shared"] == [SERVER]


def test_controller_from_days_before_a_scan_is_shared(site):
    scan = make_flows(60, 23, 0.01, peer=get_host_address, start=LATER + 3 * DAY)
    assert site.detect(make_healthy_flows(8), CALLS, scan) == [15, 1]
    assert site.record_verdict("infected", share=True)["shared"] == [SERVER]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("c2.evil.com", ["c2.evil.com"]),
        ("a.duckdns.org", ["a.duckdns.org"]),
        ("s3.amazonaws.com", []),
        ("nas.office.lan", []),
    ],
)
def test_name_is_shared_unless_local_or_multi_tenant(site, name, expected):
    names = make_name_records(1, name, start=LATER - 5)
    assert site.detect(make_healthy_flows(), CALLS, name_records=names) == [15]
    assert site.record_verdict("infected", share=True)["shared"] == expected


@pytest.mark.parametrize("port", [53, 853, 587])
def test_resolver_or_mail_server_is_not_shared(site, port):
    assert site.detect(make_healthy_flows(), make_flows(5, port, 60, start=LATER)) == [15]
    assert site.record_verdict("infected", share=True)["shared"] == []


def test_resolver_of_a_controller_lookup_is_not_shared(site):
    name = "ec2-203-0-113-9.us-east-2.compute.amazonaws.com"
    site.receive({name: 2})
    lookup = make_name_records(1, name, **{"id.resp_h": "192.0.2.53"})
    assert site.detect(make_healthy_flows(1), name_records=lookup) == [26]
    assert site.record_verdict("infected", share=True)["shared"] == []


@pytest.mark.parametrize(
    ("verdict", "options", "expected"),
    [
        ("infected", {"note": "Reported to the vendor."}, [SERVER]),
        ("cleaned", {}, [SERVER]),
        ("infected", {"share_hosts": "C2.Evil.com."}, [SERVER, "c2.evil.com"]),
        ("infected", {"withdraw": True}, []),
        ("open", {}, []),
        ("harmless", {}, []),
    ],
)
def test_later_verdict_keeps_or_withdraws_hosts(shared_site, verdict, options, expected):
    assert shared_site.record_verdict(verdict, **options)["shared"] == expected


@pytest.mark.parametrize(
    "host", ["10.0.0.1", "203.0.113.0/24", "nas.lan", "nas.home.arpa", "duckdns.org", "a b", ""]
)
def test_share_host_refuses_anything_but_one_public_host(shared_site, host):
    with pytest.raises(fedids.FedidsError, match="not one public host"):
        shared_site.record_verdict("cleaned", share_hosts=[host])
    assert fedids.cases(shared_site.state)[0]["state"] == "infected"


def test_sharing_needs_consent_and_an_infection(site):
    site.detect(make_healthy_flows(), CALLS)
    with pytest.raises(fedids.FedidsError, match="Only an infected"):
        site.record_verdict("harmless", share=True)
    export.set_sharing_enabled(site.store, False)
    with pytest.raises(fedids.FedidsError, match="does not share"):
        site.record_verdict("infected", share=True)
    assert fedids.cases(site.state)[0]["state"] == "open"


def test_disabling_sharing_deletes_no_host(shared_site):
    export.set_sharing_enabled(shared_site.store, True)
    assert list(export.get_shared_hosts(shared_site.store)) == [SERVER]
    export.set_sharing_enabled(shared_site.store, False)
    export.set_sharing_enabled(shared_site.store, True)
    assert list(export.get_shared_hosts(shared_site.store)) == [SERVER]


def test_sightings_need_a_week_and_no_open_case(site):
    site.detect(make_healthy_flows(6))
    assert export.list_sightings(site.store) == []
    site.detect(make_healthy_flows(1, start=6 * DAY))
    assert export.list_sightings(site.store) == ["198.51.100.0/24 tcp/443"]
    site.detect(make_flows(5, 6667, 60, start=7 * DAY + 99))
    assert export.list_sightings(site.store) == []


def test_sightings_leave_out_a_computer(site):
    def get_address(index):
        return f"198.18.{index}.1"

    visits = make_flows(
        1200, 443, DAY / 150, peer=lambda n: get_address(n // 5), like=ANSWERED, start=5
    )
    names = make_name_records(240, lambda index: f"site{index}.com", get_address, DAY / 30)
    assert site.detect(make_healthy_flows(8), visits, name_records=names) == []
    assert export.list_sightings(site.store) == []


@pytest.mark.parametrize(
    ("share", "task_fields", "is_answered"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"masking": None}, False),
        (True, {"run": "another"}, False),
        (True, {"sight": {"day": 7}}, False),
    ],
)
def test_sketch_needs_consent_masking_and_current_day(site, share, task_fields, is_answered):
    client_site = Site("north", None)
    authority = CertificateAuthority(site.state / "authority.json")
    client_site.secure_aggregation.credentials = authority.issue_credentials("site:north")
    IntelClient(site.sensor, site.state, share, hide_flow_time=False, ignore=()).attach(client_site)
    fields = {"sight": {"day": get_current_day()}, "masking": {"session": b"1", "advertise": {}}}
    assert bool(client_site.handle(pb.Task(**fields | task_fields)).declined) != is_answered
