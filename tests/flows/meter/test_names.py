import socket

from dpkt import dns

from support.frames import build_ip, build_pcap, build_udp, read_capture

DEVICE, RESOLVER, NAME = "192.168.7.20", "192.168.7.1", "www.example.com"


def parse_messages(messages):
    packets = [build_ip(RESOLVER, DEVICE, 17, build_udp(53, message)) for message in messages]
    return read_capture(build_pcap(packets, 101))[1]


def build_response():
    records = [
        dns.DNS.RR(name=NAME, type=dns.DNS_CNAME, cname="cdn.example.com"),
        dns.DNS.RR(name="cdn.example.com", type=dns.DNS_A, ip=socket.inet_aton("198.51.100.7")),
        dns.DNS.RR(name="other.example", type=dns.DNS_AAAA, ip6=b"\x20\1" + bytes(13) + b"\7"),
    ]
    return bytes(dns.DNS(op=0x8180, qd=[dns.DNS.Q(name=NAME)], an=records))


def test_response_gives_its_addresses_to_its_recipient():
    rows = parse_messages([build_response()])["id.orig_h", "name", "answers"].rows()
    assert rows == [(DEVICE, NAME, "198.51.100.7,2001::7")]


def test_truncated_response_gives_only_whole_names_and_addresses():
    response = build_response()
    names = parse_messages(response[:size] for size in range(len(response)))
    assert set(names["name", "answers"].rows()) == {(NAME, None), (NAME, "198.51.100.7")}


def test_longest_name_is_read_and_longer_one_is_ignored():
    texts = [".".join(["a" * 63] * 3 + ["b" * size]) for size in (61, 62)]
    names = parse_messages(bytes(dns.DNS(qd=[dns.DNS.Q(name=text)])) for text in texts)
    assert names["name"].to_list() == texts[:1]
