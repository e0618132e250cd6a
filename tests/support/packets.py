"""Synthetic packet captures, and runners of the real exporters on them."""

import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from itertools import count

import dpkt
from dpkt.tcp import TH_ACK, TH_FIN, TH_PUSH, TH_RST, TH_SYN

START_TIME = 1_767_225_600.0
ROUTER = "192.168.7.1"


def get_mac_address(address):
    return "02:00:00:00:00:" + (
        f"{int(address[10:]):02x}" if address[:10] == "192.168.7." else "01"
    )


def build_client_hello(name):
    out = ssl.MemoryBIO()
    context = ssl.create_default_context()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()


# A ServerHello with one cipher suite and no extensions.
TLS_SERVER_HELLO = b"\x16\3\3\0\x2a\2\0\0\x26\3\3" + bytes(range(32)) + b"\0\xc0\x2f\0"


class CaptureBuilder:
    """Each method adds an exchange at `offset` seconds after START_TIME."""

    def __init__(self):
        self.frames, self._ports = [], count()
        self.zeek_rows = []  # the TCP connections, as Zeek's documentation says that it logs them

    def add_tcp_connection(
        self, offset, source, peer, port, conn_state="SF", request=b"", response=b""
    ):
        """Add a connection in state SF, S0, REJ or S1. Return a function that adds segments."""
        source_port, sequence_numbers = 20_000 + next(self._ports) % 40_000, [100, 500]
        before = len(self.frames)

        def add_segment(time, is_reverse, flags, data=b""):
            endpoints = [(source, source_port), (peer, port)][:: -1 if is_reverse else 1]
            segment = dpkt.tcp.TCP(
                sport=endpoints[0][1], dport=endpoints[1][1], flags=flags, data=data
            )
            segment.seq, segment.ack = (
                sequence_numbers[is_reverse],
                sequence_numbers[not is_reverse] if flags & TH_ACK else 0,
            )
            sequence_numbers[is_reverse] += len(data) + bool(flags & (TH_SYN | TH_FIN))
            self.add_packet(time, endpoints[0][0], endpoints[1][0], 6, segment)

        steps = [(0, TH_SYN)]
        if conn_state == "REJ":
            steps += [(1, TH_RST | TH_ACK)]
        elif conn_state != "S0":
            steps += [(1, TH_SYN | TH_ACK), (0, TH_ACK)]
            steps += (
                [(0, TH_PUSH | TH_ACK, request), (1, TH_PUSH | TH_ACK, response)] if request else []
            )
        if conn_state == "SF":
            steps += [(0, TH_FIN | TH_ACK), (1, TH_FIN | TH_ACK), (0, TH_ACK)]
        for number, step in enumerate(steps):
            add_segment(offset + number / 100, *step)
        is_reverse = sum(step[0] for step in steps)
        history = {"S0": "S", "REJ": "Sr"}.get(conn_state, "ShA" + "Dd" * bool(request) + "Ff")
        self.zeek_rows.append(
            {
                "ts": START_TIME + offset,
                "id.orig_h": source,
                "id.orig_p": source_port,
                "id.resp_h": peer,
            }
            | {"id.resp_p": port, "proto": "tcp", "conn_state": conn_state, "history": history}
            | {"service": "ssl" if response == TLS_SERVER_HELLO else None}
            | {"orig_pkts": len(self.frames) - before - is_reverse, "resp_pkts": is_reverse}
        )
        return add_segment

    def add_dns_lookup(self, offset, source, name, address=None):
        source_port = 20_000 + next(self._ports) % 40_000
        message = dpkt.dns.DNS(id=7, qd=[dpkt.dns.DNS.Q(name=name)])
        self.add_datagram(offset, source, source_port, ROUTER, 53, bytes(message))
        message.qr, message.rcode = 1, 0 if address else 3
        if address:
            message.an = [dpkt.dns.DNS.RR(name=name, type=1, ttl=60, ip=socket.inet_aton(address))]
        self.add_datagram(offset + 0.01, ROUTER, 53, source, source_port, bytes(message))

    def add_dhcp_lease(self, offset, address, host_name):
        mac = bytes.fromhex(get_mac_address(address).replace(":", ""))
        number = socket.inet_aton(address)
        request = dpkt.dhcp.DHCP(chaddr=mac, opts=[(53, b"\3"), (50, number), (12, host_name)])
        acknowledgement = dpkt.dhcp.DHCP(
            op=2, chaddr=mac, yiaddr=int.from_bytes(number), opts=[(53, b"\5")]
        )
        self.add_datagram(offset, "0.0.0.0", 68, "255.255.255.255", 67, bytes(request))
        self.add_datagram(offset + 0.01, ROUTER, 67, address, 68, bytes(acknowledgement))

    def add_ping(self, offset, source, peer):
        for delay, kind, endpoints in ((0, 8, (source, peer)), (0.01, 0, (peer, source))):
            echo = dpkt.icmp.ICMP.Echo(id=1, seq=1, data=b"hello")
            self.add_packet(offset + delay, *endpoints, 1, dpkt.icmp.ICMP(type=kind, data=echo))

    def add_datagram(self, offset, source, source_port, peer, port, data):
        self.add_packet(
            offset,
            source,
            peer,
            17,
            dpkt.udp.UDP(sport=source_port, dport=port, ulen=8 + len(data), data=data),
        )

    def add_packet(self, offset, source, peer, protocol, content):
        packet = dpkt.ip.IP(src=socket.inet_aton(source), dst=socket.inet_aton(peer), p=protocol)
        packet.data = content
        macs = (
            bytes.fromhex(get_mac_address(address).replace(":", "")) for address in (peer, source)
        )
        self.frames.append(
            (START_TIME + offset, (b"".join(macs) + b"\x08\0" + bytes(packet)).ljust(60, b"\0"))
        )

    def save(self, path):
        with path.open("wb") as file:
            writer = (dpkt.pcapng if path.suffix == ".pcapng" else dpkt.pcap).Writer(file)
            writer.writepkts(sorted(self.frames, key=lambda frame: frame[0]))
        return path


def _run_tool(*command, **options):
    if not shutil.which(command[0]):
        raise FileNotFoundError(command[0])
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, **options
    ).stdout


def run_suricata(capture, directory):
    settings = directory / "suricata.yaml"
    settings.write_text(
        "%YAML 1.1\n---\noutputs:\n- eve-log:\n    enabled: yes\n    filename: eve.json\n"
        "    ethernet: yes\n    types: [flow, dns, tls, http, {dhcp: {extended: yes}}]\n"
        "app-layer: {protocols: {dhcp: {enabled: yes}}}\nunix-command: {enabled: no}\n"
    )
    _run_tool(
        "suricata",
        "-c",
        settings,
        "-r",
        capture,
        "-l",
        directory,
        "--runmode=single",
        "-S/dev/null",
    )
    return directory / "eve.json"


def run_nfpcapd(capture, directory):
    (directory / "collected").mkdir()
    _run_tool("nfpcapd", "-r", capture, "-w", directory / "collected", "-t", 3600)
    return directory / "collected"


def run_nfdump(nfcapd_directory, output_format):
    path = nfcapd_directory.with_name(f"nfdump.{output_format}")
    path.write_bytes(
        _run_tool("nfdump", "-R", nfcapd_directory, "-o", output_format, env={"TZ": "UTC"})
    )
    return path


def run_nfstream(capture, directory, flags=False):
    path = directory / f"nfstream{'-flags' * flags}.csv"
    streamer = f"nfstream.NFStreamer(sys.argv[1], n_meters=1, statistical_analysis={flags})"
    _run_tool(
        sys.executable, "-c", f"import nfstream, sys; {streamer}.to_csv(sys.argv[2])", capture, path
    )
    return path


def run_argus(capture, directory, flags=True):
    path, fields = (
        directory / "flows.binetflow",
        "stime dur proto saddr sport dir daddr dport state",
    )
    (directory / "ra.conf").write_text('RA_TIME_FORMAT="%Y/%m/%d %T.%f"\n')
    _run_tool("argus", "-X", "-r", capture, "-w", directory / "flows.argus")
    command = [
        "ra",
        "-X",
        "-F",
        directory / "ra.conf",
        "-nr",
        directory / "flows.argus",
        "-c,",
        "-L0",
    ]
    command += ["-Zb"] * flags + ["-s", *fields.split(), "pkts", "bytes", "sbytes", "spkts"]
    path.write_bytes(_run_tool(*command, env={"TZ": "UTC"}))
    return path
