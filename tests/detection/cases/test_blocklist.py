import json
import subprocess
import sys
import time
from contextlib import closing

import pytest

import fedids
from fedids_detection.cases.blocklist import BlocklistEntry, format_nftables
from fedids_detection.intel.feed import save_controllers
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from support.cases import detect_with_state
from support.monitoring import require_tool
from support.stack import wait_until
from support.traffic import DEVICE, SERVER, VENDOR, make_flows, make_healthy_flows


def list_hosts(state):
    return {(kind, host) for kind, host, _ in fedids.blocklist(state)}


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ("infected", {("controller", SERVER), ("device", DEVICE)}),
        ("cleaned", {("controller", SERVER)}),
        ("harmless", set()),
        ("open", set()),
    ],
)
def test_blocklist_follows_the_latest_verdict(tmp_path, verdict, expected):
    calls = make_flows(60, 6667, 60, start=4 * DAY)
    [alert] = detect_with_state(tmp_path, make_healthy_flows(), calls)
    fedids.verdict(tmp_path, alert["case"], "infected")
    fedids.verdict(tmp_path, alert["case"], verdict)
    assert list_hosts(tmp_path) == expected


def test_received_controller_is_listed_unless_expired_invalid_or_exempt(tmp_path):
    until = time.time() + 100
    entries = [(host, 1, until) for host in (SERVER, VENDOR, "192.168.1.1", "a.example; flush")]
    with closing(SensorStore(tmp_path)) as store:
        save_controllers(store, [*entries, ("203.0.113.1", 1, 0)])
    (allowlist := tmp_path / "allowlist").write_text(VENDOR)
    assert not detect_with_state(tmp_path, make_healthy_flows(), allowlists=[allowlist])
    assert fedids.blocklist(tmp_path) == [("controller", SERVER, until)]


def test_nftables_blocks_a_listed_host_until_its_entry_expires(hosts):
    near, nft = hosts[0], [*hosts[0], require_tool("nft", "nftables")]

    def load(script):
        subprocess.run([*nft, "-f", "-"], input=script, text=True, check=True)

    def can_send():
        code = "import socket; socket.socket(type=2).sendto(b'', ('10.77.0.2', 9))"
        return not subprocess.run(
            [*near, sys.executable, "-c", code], capture_output=True
        ).returncode

    def load_blocklist(lifetime):
        names, until = ("10.77.0.2", "2001:db8::1", "evil.example"), time.time() + lifetime
        load(format_nftables([BlocklistEntry("controller", name, until) for name in names]))

    load_blocklist(30 * DAY)
    assert can_send()  # fedids adds no rule
    load("""add chain inet fedids output { type filter hook output priority 0; }
        add rule inet fedids output ip daddr @controllers_v4 drop""")
    assert not can_send()
    listing = subprocess.check_output([*nft, "-j", "list set inet fedids controllers_v6"])
    [element] = json.loads(listing)["nftables"][1]["set"]["elem"]
    assert element["elem"]["timeout"] == pytest.approx(30 * DAY, abs=5)
    load_blocklist(2)
    wait_until(can_send, timeout=20, interval=0.5)
    load_blocklist(DAY)
    assert not can_send()
    load(format_nftables([]))
    assert can_send()


def test_peer_of_an_undecided_finding_is_not_listed(tmp_path):
    calls = make_flows(60, 6667, 60, start=4 * DAY)
    other_calls = make_flows(60, 4444, 60, peer="45.33.2.9", start=4.1 * DAY)
    first, _ = detect_with_state(tmp_path, make_healthy_flows(), calls, other_calls)
    fedids.verdict(tmp_path, first["case"], "infected", finding=first["finding"])
    assert list_hosts(tmp_path) == {("controller", SERVER), ("device", DEVICE)}
