import json
import sys
from subprocess import run

# Sends more than the ring holds before the first read.
OVERFLOW = """
import json, socket
from fedids_flows.read_stats import ReadStats
from fedids_flows.tailing.sources import InterfaceSource
from support.frames import build_ip, build_udp, wrap_ethernet

source = InterfaceSource("cable", stats := ReadStats(quiet=True))
sender = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
sender.bind(("cable", 0))
frame = wrap_ethernet(build_ip("10.77.0.1", "10.77.0.2", 17, build_udp(9, bytes(1400))))
for _ in range(30_000):
    sender.send(frame)
flows = source.finish().flows.filter(proto="udp")
print(json.dumps([flows["orig_pkts"].sum(), stats.dropped_packets, list(stats.warnings)]))
"""


def test_packets_that_overflow_ring_are_counted(hosts, request):
    command = [*hosts[0], sys.executable, "-c", OVERFLOW]
    output = run(command, cwd=request.config.rootpath / "tests", capture_output=True, check=True)
    read_count, drop_count, warnings = json.loads(output.stdout)
    assert 15_000 < read_count < 30_000
    assert 0 <= read_count + drop_count - 30_000 < 20  # the kernel also sends some, for IPv6
    assert "faster than they are read" in warnings[0]
