"""Addresses, proxies, partitions and packet loss between network namespaces."""

import os
import re
import shutil
import socket
import subprocess
from functools import partial

import pytest

from support.stack import enter_namespace, find_free_port, wait_until


@pytest.mark.parametrize(
    ("listen", "host"), [("127.0.0.1", "localhost"), ("127.0.0.3", "127.0.0.3"), ("[::1]", "[::1]")]
)
def test_site_connects_by_name_or_address_and_ignores_proxy_variables(stack, listen, host):
    if "[" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    port = find_free_port()
    stack.address = f"{listen}:{port}"
    stack.start_server("--clients", 2)
    proxy = partial(os.putenv, "grpc_proxy", f"http://127.0.0.1:{find_free_port()}")
    stack.start_client("north", "--server", f"{host}:{port}", prepare=proxy).wait_for_output(
        "Connected"
    )
    assert stack.get_status()["sites"]["north"]["connected"]


def run_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """Two namespaces joined by a veth pair, with no other route."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("network namespaces need root, iproute2 and nftables")
    near, far = names = [f"fedids-{side}-{os.getpid()}" for side in ("near", "far")]
    try:
        if subprocess.run(["ip", "netns", "add", near], capture_output=True).returncode:
            pytest.skip("this machine does not allow network namespaces")
        run_command("ip", "netns", "add", far)
        run_command(
            "ip", "-n", near, "link", "add", "veth0", "type", "veth", "peer", "veth0", "netns", far
        )
        for number, name in enumerate(names, 1):
            run_command("ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "veth0")
            run_command("ip", "-n", name, "link", "set", "veth0", "up")
            run_command("ip", "-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def set_packet_loss(hosts, percent):
    """Drop `percent` of packets in each direction, and return the previous rule's drop count."""
    dropped = 0
    condition = f"numgen random mod 100 < {percent}" if percent < 100 else ""
    rule = f"iifname veth0 {condition} counter drop"
    rules = f"table inet lossy {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
    for host in hosts:
        nft = "ip", "netns", "exec", host, "nft"
        dropped += sum(map(int, re.findall(r"packets (\d+)", run_command(*nft, "list ruleset"))))
        run_command(*nft, f"flush ruleset; {rules}")
    return dropped


def test_rounds_continue_through_partition_and_packet_loss(stack, hosts):
    near, far = (partial(enter_namespace, name) for name in hosts)
    stack.address = "192.0.2.1:50051"
    arguments = "--clients", 2, "--rounds", 10**5, "--set", "epochs=1", "--deadline", "2s"
    server = stack.start_server(*arguments, prepare=near)
    stack.start_client("near", "--engine", "plain", prepare=near)
    remote = stack.start_client("far", "--engine", "plain", prepare=far)

    def wait_for_rounds(message, count):
        before = server.output.count(message)
        wait_until(lambda: server.output.count(message) >= before + count, message)

    wait_for_rounds("2 of 2 sites", 1)
    set_packet_loss(hosts, 100)
    wait_for_rounds("1 of 1 sites", 3)
    assert "far: no reply within 2 s" in server.output
    assert set_packet_loss(hosts, 10) > 0
    wait_for_rounds("2 of 2 sites", 15)
    assert set_packet_loss(hosts, 0) > 0
    assert remote.process.is_alive()
    assert "refused" not in server.output
