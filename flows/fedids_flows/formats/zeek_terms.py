"""Derivation of Zeek's fields from what other tools record."""

import polars as pl
from polars import col

from fedids_flows.conversion.values import convert_column
from fedids_flows.icmp import COUNTERPART_TYPES

FIN, SYN, RST, ACK = 1, 2, 4, 16  # as in a TCP header

# The protocols that Zeek recognises. Others stay null, so that all sources agree on unknown ones.
_SERVICES = {
    name: name
    for name in (
        *("dhcp", "dnp3", "dns", "dtls", "ftp", "http", "imap", "irc", "ldap", "modbus", "mqtt"),
        *("mysql", "ntp", "pop3", "radius", "rdp", "rfb", "sip", "smb", "smtp", "snmp", "socks"),
        *("ssh", "syslog"),
    )
}
_SERVICES |= dict.fromkeys(("tls", "imaps", "pops", "smtps", "ftps", "doh_dot"), "ssl")
_SERVICES |= dict.fromkeys(("mdns", "llmnr"), "dns")
_SERVICES |= dict.fromkeys(("http2", "http_proxy", "http_connect", "websocket"), "http")
_SERVICES |= {"quic": "quic,ssl", "ftp_control": "ftp", "vnc": "rfb", "krb5": "krb"}
_SERVICES |= {"kerberos": "krb", "smbv1": "smb", "smbv23": "smb", "dcerpc": "dce_rpc"}


def map_service(name: pl.Expr) -> pl.Expr:
    """Map Suricata's or nDPI's protocol `name`, such as `TLS.Google`, to Zeek's service."""
    protocol = name.str.to_lowercase().str.extract(r"^([^.]+)")
    return protocol.replace_strict(_SERVICES, default=None, return_dtype=pl.String)


def normalize_protocols(rows: pl.DataFrame) -> pl.DataFrame:
    """Normalize `proto`, on which ports and states depend. Invalid values are reported later."""
    names = convert_column("proto", rows["proto"])[0]
    return rows.with_columns(names.fill_null(rows["proto"].cast(pl.String)))


def parse_integer(name: str) -> pl.Expr:
    """Parse the text column `name`, in which 17 may also be written 17.0 or 1.7E+01."""
    return col(name).cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)


def parse_tcp_flags(letters: pl.Expr) -> pl.Expr:
    """Convert `letters` such as `...AP.SF` or `FSPA` to a bit mask."""
    bits = {"F": FIN, "S": SYN, "R": RST, "A": ACK}
    return pl.sum_horizontal(
        (letters.str.contains(letter, literal=True) * bit for letter, bit in bits.items()),
        ignore_nulls=False,
    ).cast(pl.Int64)


def has_flag(flags: pl.Expr, flag: int) -> pl.Expr:
    return (flags & flag) > 0


def derive_conn_state(answered: pl.Expr) -> pl.Expr:
    """Derive `conn_state` from `orig_flags` and `resp_flags`, the union of each side's TCP flags.

    They are unordered, so `history` cannot be derived. An originator that sent an ACK received a
    response, even if the sensor sees only one direction.
    """
    orig, resp, is_udp = col("orig_flags"), col("resp_flags"), col("proto") == "udp"
    established = has_flag(resp, SYN) | (has_flag(orig, ACK) & ~answered)
    rules = (  # the first that holds applies
        (col("proto").is_in(["icmp", "unknown_transport"]), "OTH"),
        (is_udp & answered, "SF"),
        (is_udp, "S0"),
        (orig.is_null() | resp.is_null(), None),
        (~has_flag(orig, SYN), "OTH"),
        (~established & has_flag(resp, RST), "REJ"),
        (~established & has_flag(orig, RST), "RSTOS0"),
        (~established & has_flag(orig, FIN), "SH"),
        (~established, "S0"),
        (has_flag(orig & resp, FIN), "SF"),
        (has_flag(orig, RST), "RSTO"),
        (has_flag(resp, RST), "RSTR"),
        (has_flag(orig, FIN), "S2"),
        (has_flag(resp, FIN), "S3"),
    )
    state = pl.lit("S1")
    for condition, name in reversed(rules):
        state = pl.when(condition).then(pl.lit(name, pl.String)).otherwise(state)
    return state.alias("conn_state")


def with_icmp_ports(rows: pl.DataFrame, icmp_type: pl.Expr, icmp_code: pl.Expr) -> pl.DataFrame:
    """Set Zeek's ICMP ports in the `rows` where `icmp_type` is not null."""
    counterpart = pl.when(col("id.orig_h").str.contains(":", literal=True))
    v4, v6 = (
        icmp_type.replace_strict(COUNTERPART_TYPES[version], default=None, return_dtype=pl.Int64)
        for version in (4, 6)
    )
    ports = {
        "id.orig_p": icmp_type,
        "id.resp_p": counterpart.then(v6).otherwise(v4).fill_null(icmp_code),
    }
    return rows.with_columns(
        pl.when(icmp_type.is_null()).then(name).otherwise(port.cast(rows.schema[name])).alias(name)
        for name, port in ports.items()
    )


def parse_times(times: pl.Series, time_format: str) -> pl.Series:
    """Parse `times` in `time_format` as epoch seconds. Others stay text, for `convert_column`."""
    parsed = times.str.to_datetime(time_format, strict=False, time_unit="us", cache=False)
    return merge_unparsed(parsed.dt.epoch("us") / 1e6, times)


def merge_unparsed(parsed: pl.Series, text: pl.Series) -> pl.Series:
    """Return `parsed`, or as text with the cells of `text` where parsing gave null."""
    is_complete = parsed.null_count() == text.null_count()
    return parsed if is_complete else parsed.cast(pl.String).fill_null(text)
