"""Reading one feed or plain list into indicators. An unusable row is skipped and counted."""

import logging
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from fedids_base.errors import FedidsError, escape_control_characters
from fedids_flows.conversion.values import format_cell, normalize_cell, parse_boolean
from fedids_flows.feeds.records import Record, read_records
from fedids_flows.networks import (
    Network,
    is_address_like,
    parse_domain,
    parse_list,
    parse_network,
    read_list_text,
    split_port,
)

log = logging.getLogger(__name__)
_REMEDY = "give a threat feed, or write one address, network or domain a line"
_SINKHOLES = {"0.0.0.0", "127.0.0.1", "::"}  # a hosts file maps blocked names to these
_VALUE_KEYS = "indicator", "ioc_value", "dst_ip", "dstip", "ip_address", "cidr", "url", "value"
_FAMILY_KEYS = "family", "meta.family", "malware_printable", "fk_malware", "malware"
_PEER_TYPE = re.compile(r"(intel::)?(addr|subnet|domain|hostname|url|ip)\b|ipv[46]", re.IGNORECASE)
# URLhaus lists a family among tags for the file's type and architecture.
_FILE_TAG = re.compile(
    r"none|\d+(-bit)?|elf|exe|dll|sh|zip|apk|ascii|opendir|ua-.*|arm.*|mips.*|x86.*", re.IGNORECASE
)
# Flows have no URL paths, so one malicious file on these services must not list the service.
_SHARED_HOST = re.compile(
    r"(^|\.)(github|githubusercontent|gitlab|bitbucket|sourceforge|google|googleapis|dropbox"
    r"|googleusercontent|dropboxusercontent|discord|discordapp|telegram|pastebin|archive|live"
    r"|microsoft|sharepoint|amazonaws|aliyuncs|mediafire|jsdelivr|cloudinary|imgur|qq|baidu"
    r"|steamcommunity)\.(com|org|net)$|^(t\.me|bit\.ly|1drv\.ms|ipfs\.io|mega\.nz)$"
)
_MAX_LABEL_LENGTH = 80


class Indicator(NamedTuple):
    peer: Network | str
    feed: str
    family: str | None = None


def read_feed(path: Path) -> list[Indicator]:
    """Return the indicators in `path`, or raise an error if the whole file is unusable."""
    text, feed, errors = read_list_text(path), _clean_label(path.name) or "", list[str]()
    try:
        records = read_records(text)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{path} is not a readable feed ({error})"
        raise FedidsError(cause, "download it again.") from None
    indicators = []
    if records is None:
        text = re.sub(r"(?m)^;.*://.*", "", text)  # a comment in the text form of Spamhaus DROP
        lines = parse_list(text, path, _parse_line, _REMEDY, errors)
        indicators = [Indicator(peer, feed) for line in lines for peer in line]
    for row_number, record in enumerate(records or (), 1):
        try:
            indicators.append(_parse_record(record, feed))
        except ValueError as error:
            errors.append(f"record {row_number}: {error}")
    if errors and not indicators:
        raise FedidsError(f"{path} has no usable entry ({errors[0]})", f"{_REMEDY}.")
    if not indicators and records is None:
        raise FedidsError(f"{path} has no entries", "download it again, or omit --known-bad.")
    if errors:
        log.warning("Skipped %d of the rows in %s. The first is %s.", len(errors), path, errors[0])
    return indicators


def _parse_record(record: Record, default_feed: str) -> Indicator:
    def get_first(*keys: str) -> str | None:
        values = (normalize_cell(str(record[key])) for key in keys if record.get(key) is not None)
        return next(filter(None, values), None)

    kind, expiry = get_first("indicator_type", "ioc_type", "type"), get_first("valid_until")
    if not (value := get_first(*_VALUE_KEYS)) or (kind and not _PEER_TYPE.match(kind)):
        raise ValueError("it has no address, network, domain or URL")
    if parse_boolean(get_first("to_ids") or "") is False:
        raise ValueError("its to_ids is off")
    expires_at = datetime.fromisoformat(expiry) if expiry else datetime.max
    # Converting `expires_at` to UTC would overflow in the years 1 and 9999.
    is_expired = expires_at.replace(tzinfo=expires_at.tzinfo or UTC) < datetime.now(UTC)
    if is_expired or parse_boolean(get_first("revoked", "deleted") or ""):
        raise ValueError("it has expired or been revoked")
    value = value.replace("[.]", ".").partition("|")[0]  # MISP appends a port or an address
    if "://" in value or (kind or "").lower().endswith("url"):
        value = _get_url_host(value)
    host = split_port(value)[0]
    tags = (tag for tag in (get_first("tags") or "").split(",") if not _FILE_TAG.fullmatch(tag))
    return Indicator(
        parse_domain(host) or parse_network(host),
        _clean_label(get_first("meta.source")) or default_feed,
        _clean_label(get_first(*_FAMILY_KEYS) or ", ".join(tags)),
    )


def _parse_line(tokens: list[str]) -> list[Network | str]:
    """Find the indicators among `tokens`, which may also hold a date or a malware name."""
    if "://" in tokens[0]:
        tokens = [_get_url_host(tokens[0])]
    hosts = [split_port(token)[0] for token in tokens]
    domains: list[Network | str] = [domain for host in hosts if (domain := parse_domain(host))]
    addresses = [host for host in hosts if is_address_like(host) and not parse_domain(host)]
    if hosts[0] in _SINKHOLES and hosts[1:] and _SINKHOLES.issuperset(addresses):
        return domains  # a line of a hosts file
    if domains and _SINKHOLES.issuperset(addresses):
        return domains[:1]
    if len(addresses) > 1:
        raise ValueError(f"the line has {len(addresses)} addresses")
    return [parse_network((addresses or hosts)[0])]


def _get_url_host(url: str) -> str:
    host = urlsplit(url if re.match(r"\w+://", url) else f"//{url}").hostname or ""
    if _SHARED_HOST.search(host):
        raise ValueError(f"its URL is on the shared host {format_cell(host)}")
    return host


def _clean_label(text: str | None) -> str | None:
    return escape_control_characters(text or "")[:_MAX_LABEL_LENGTH] or None
