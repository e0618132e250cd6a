import pytest

from support.frames import build_pcap, read_capture
from support.packets import TLS_SERVER_HELLO, CaptureBuilder, build_client_hello

DEVICE, PEER = "192.168.7.20", "198.51.100.7"
MQTT_CONNECT = b"\x10\x10\0\4MQTT\4\2\0\x3c\0\4plug"
EXCHANGES = {
    "http": (8000, b"GET / HTTP/1.1\r\nHost: a.example\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n"),
    "ssh": (2222, b"SSH-2.0-dropbear\r\n", b"SSH-2.0-OpenSSH_9.6\r\n"),
    "irc": (6667, b"NICK bot\r\nUSER bot 0 * :bot\r\n", b":irc.example 001 bot :Welcome\r\n"),
    "mqtt": (1883, MQTT_CONNECT, b"\x20\2\0\0"),
    None: (80, b"\1\2\3\4", b"\5\6"),
}


@pytest.mark.parametrize("service", EXCHANGES)
def test_service_comes_from_payload(service):
    capture, (port, request, response) = CaptureBuilder(), EXCHANGES[service]
    capture.add_tcp_connection(0, DEVICE, PEER, port, request=request, response=response)
    flows, names, _ = read_capture(build_pcap(capture.frames))
    assert flows["service"].to_list() == [service]
    assert names["log", "name"].rows() == [("http", "a.example")] * (service == "http")


def test_long_unknown_exchange_is_not_named_by_its_port():
    capture = CaptureBuilder()
    add_segment = capture.add_tcp_connection(0, DEVICE, PEER, 443, "S1")
    for index in range(30):
        add_segment(1 + index, index % 2, 0x18, b"\5\6" * 40)
    assert read_capture(build_pcap(capture.frames))[0]["service"].to_list() == [None]


@pytest.mark.parametrize("chunk_size", [None, 100])
def test_client_hello_in_two_segments_gives_one_name(chunk_size):
    capture, hello = CaptureBuilder(), build_client_hello("tls.example.com")
    add_segment = capture.add_tcp_connection(0, DEVICE, PEER, 443, "S1")
    for time, (is_reply, data) in enumerate(
        [(0, hello[:60]), (0, hello[60:]), (1, TLS_SERVER_HELLO)]
    ):
        add_segment(1 + time, is_reply, 0x18, data)
    flows, names, _ = read_capture(build_pcap(capture.frames), chunk_size)
    assert flows["service", "history"].rows() == [("ssl", "ShADd")]
    assert names["name"].to_list() == ["tls.example.com"]
