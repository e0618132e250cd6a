import pytest

import fedids
from fedids_detection.times import DAY
from support.cases import detect_with_state
from support.traffic import (
    DEVICE,
    SERVER,
    START,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_name_records,
    merge_flows,
)

SCANNERS = ["10.0.0.1", "10.0.0.12"]


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    names = merge_flows(
        make_name_records(1, "Écran", log="dhcp", mac="24:0a:c4:11:22:33", start=-9),
        make_name_records(1, "c2.evil.com", start=3 * DAY),
    )
    detect_with_state(
        state,
        make_healthy_flows(),
        make_flows(6, 4444, 600, start=3 * DAY + 100),
        make_flows(60, 23, peer=lambda n: f"192.0.2.{n + 1}", device=SCANNERS[1]),
        make_flows(1000, 23, peer=get_host_address, device=SCANNERS[0], start=10),
        name_records=names,
    )
    fedids.name_device(state, DEVICE, "Écran mural")
    fedids.verdict(state, fedids.cases(state, device=SCANNERS[1])[0]["id"], "infected")
    return state


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, [SCANNERS[0], DEVICE, SCANNERS[1]]),
        ({"status": "infected"}, SCANNERS[1:]),
        ({"device": "10.0.0.1"}, SCANNERS[:1]),
        ({"device": "10.0.0."}, SCANNERS),
        ({"device": "éCRAN M"}, [DEVICE]),
        ({"device": "24-0A-C4-11-22-33"}, [DEVICE]),
        ({"device": "240a.c411.2233"}, [DEVICE]),
        ({"device": "' OR 1 --"}, []),
        ({"peer": SERVER}, [DEVICE]),
        ({"peer": "203.0.113."}, [DEVICE]),
        ({"peer": "EVIL.com"}, [DEVICE]),
        ({"peer": "192.0.2.0/24"}, SCANNERS[1:]),
        ({"peer": "vil.com"}, []),
        ({"peer": get_host_address(999)}, SCANNERS[:1]),
        ({"since": "2023-11-16"}, [DEVICE]),
        ({"until": "2023-11-15"}, SCANNERS),
        ({"until": START + 5}, SCANNERS[1:]),
    ],
    ids=str,
)
def test_filter_selects_cases(state, filters, expected):
    assert [case["device"] for case in fedids.cases(state, **filters)] == expected


def test_ambiguous_date_is_refused(state):
    with pytest.raises(fedids.FedidsError, match="year first"):
        fedids.cases(state, since="01/02/2023")
