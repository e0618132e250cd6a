"""DNS and DHCP messages as rows with Zeek's field names. nDPI gives no answers or leases."""

from ipaddress import ip_address

import numpy as np
import polars as pl
from polars import col

from fedids_flows.meter.connections import format_endpoints, orient_endpoints
from fedids_flows.meter.frames import Buffer, Integers
from fedids_flows.meter.headers import UDP, format_addresses, read_addresses

MAX_ANSWERS = 64  # of one DNS message
_MAX_NAME_BYTES, _A, _AAAA = 255, 1, 28
_DHCP_SCHEMA = dict.fromkeys(("mac", "assigned_addr", "host_name"), pl.String)


def uses_udp_port(port: int) -> pl.Expr:
    has_port = (col("source_port") == port) | (col("destination_port") == port)
    return (col("protocol") == UDP) & has_port


def parse_dns(buffer: Buffer, packets: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each of `packets` that is a DNS message, with the packet's `frame`."""
    starts, ends = packets["payload_offset"].to_numpy(), packets["end"].to_numpy()
    queries = buffer.read_values(starts + 12, f"V{_MAX_NAME_BYTES + 1}").view(np.uint8)
    queries = queries.reshape(-1, _MAX_NAME_BYTES + 1)
    queries[(queries == 0) | (queries > 127)] = ord("?")
    name_ends = _skip_names(buffer, starts + 12, queries)
    sizes = name_ends - starts - 12
    is_valid = (buffer.read(starts + 4, 2) == 1) & (buffer.read(name_ends - 1) == 0)
    is_valid &= (sizes <= _MAX_NAME_BYTES) & (name_ends + 4 <= ends)
    queries[np.arange(queries.shape[1]) >= sizes[:, None] - 1] = 0
    texts = queries[:, 1:].copy().view(f"S{_MAX_NAME_BYTES}").ravel()
    flags = buffer.read(starts + 2, 2)
    counts = buffer.read(starts + 6, 2) * is_valid
    rows = packets.with_columns(
        is_response=flags >= 0x8000,
        query=pl.Series(texts.tolist(), dtype=pl.Binary).cast(pl.String),
        answers=_parse_answers(buffer, name_ends + 4, ends, counts),
        rcode=flags & 15,
    ).filter(is_valid)
    rows = rows.with_columns(orient_endpoints(col("is_response")))
    fields = rows.select("frame", "query", "answers", rcode=pl.when("is_response").then("rcode"))
    return format_endpoints(rows, "time").hstack(fields).with_columns(log=pl.lit("dns"))


def parse_dhcp(buffer: Buffer, packets: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each request and acknowledgement among `packets`."""
    spans = packets["payload_offset", "end"].iter_rows()
    fields = [_parse_dhcp_message(buffer.data[start:end]) for start, end in spans]
    rows = packets.with_columns(orient_endpoints(col("destination_port") == 68))
    rows = format_endpoints(rows, "time").with_columns(log=pl.lit("dhcp"))
    return rows.hstack(pl.DataFrame(fields, _DHCP_SCHEMA, orient="row")).drop_nulls("mac")


def _skip_names(buffer: Buffer, starts: Integers, texts: np.ndarray | None = None) -> Integers:
    """Return the end of the DNS name at each of `starts`, and write its dots to `texts`."""
    offsets, rows = starts.copy(), np.arange(len(starts))
    while len(rows):
        lengths = buffer.read(offsets[rows])
        is_label = (lengths > 0) & (lengths < 64) & (offsets[rows] - starts[rows] < _MAX_NAME_BYTES)
        rows = rows[is_label]
        if texts is not None:
            texts[rows, offsets[rows] - starts[rows]] = ord(".")
        offsets[rows] += lengths[is_label] + 1
    return offsets + 1 + (buffer.read(offsets) > 0)  # a zero, or a pointer of two bytes


def _parse_answers(
    buffer: Buffer, offsets: Integers, ends: Integers, counts: Integers
) -> pl.Series:
    """Return the comma-separated addresses in each message's `counts` records from `offsets`."""
    rows, found = np.arange(len(offsets)), [np.empty((3, 0), np.int64)]
    for index in range(min(int(counts.max(initial=0)), MAX_ANSWERS)):
        rows = rows[(counts[rows] > index) & (offsets[rows] < ends[rows])]
        fields = _skip_names(buffer, offsets[rows])
        types, sizes = buffer.read(fields, 2), buffer.read(fields + 8, 2)
        offsets[rows] = fields + 10 + sizes
        is_address = ((types == _A) & (sizes == 4)) | ((types == _AAAA) & (sizes == 16))
        found.append(np.stack([rows, fields + 10, sizes])[:, is_address & (offsets <= ends)[rows]])
    rows, address_offsets, sizes = np.hstack(found)
    addresses = format_addresses(read_addresses(buffer, address_offsets, sizes == 16))
    answers = pl.DataFrame({"row": rows, "text": addresses}).group_by("row")
    joined = answers.agg(col("text").str.join(","))
    return pl.repeat("", len(offsets), eager=True).scatter(joined["row"], joined["text"])


def _parse_dhcp_message(payload: bytes) -> tuple[str | None, ...]:
    """Parse a request, which may have the host name, or an acknowledgement, which has the lease."""
    from dpkt import dhcp

    try:
        message = dhcp.DHCP(payload)
        options = dict(message.opts)
        if options[dhcp.DHCP_OPT_MSGTYPE][0] in (dhcp.DHCPREQUEST, dhcp.DHCPACK):
            host_name = options.get(dhcp.DHCP_OPT_HOSTNAME, b"").decode(errors="replace")
            address = str(ip_address(message.yiaddr or message.ciaddr))
            return message.chaddr.hex(":"), address, host_name or None
    except Exception:  # the payload is untrusted, and dpkt raises many error types
        pass
    return None, None, None
