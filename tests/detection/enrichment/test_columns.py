import pytest

from fedids_detection.enrichment.columns import enrich_flows
from support.traffic import ANSWERED, UNANSWERED, detect_signals, make_flows


@pytest.mark.parametrize(
    ("peer", "proto", "like", "is_unicast"),
    [
        ("10.0.2.255", "udp", UNANSWERED, False),
        ("10.0.3.255", "udp", UNANSWERED, False),  # of a /23
        ("10.255.255.255", "icmp", UNANSWERED, False),
        ("255.255.255.255", "udp", UNANSWERED, False),
        ("10.0.1.255", "udp", UNANSWERED, True),  # no subnet that ends there has the source
        ("10.0.2.255", "udp", ANSWERED, True),
        ("10.0.2.255", "tcp", UNANSWERED, True),
    ],
)
def test_address_ending_in_255_is_a_broadcast_only_if_it_can_be(peer, proto, like, is_unicast):
    flows = make_flows(2, 137, device="10.0.2.5", peer=peer, proto=proto, like=like)
    assert enrich_flows(flows)["is_unicast"].to_list() == [is_unicast] * 2


def test_port_sweep_of_a_host_ending_in_255_is_found():
    sweep = make_flows(60, lambda n: 2000 + n, device="10.0.0.5", peer="10.0.0.255")
    assert detect_signals(sweep) == ["port-sweep"]
