"""The records of structured feeds: tables, JSON lines, MISP events and STIX bundles."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fedids_flows.formats.delimited import split_line

type Record = dict[str, Any]  # has lower-case keys, and is empty if the row is unreadable

# A table is a known feed if its header has one of these columns.
_FEED_COLUMNS = {"indicator_type", "ioc_value", "url_status", "dstip", "c2_status", "to_ids"}
_MAX_TITLE_LINES = 50
_MISP_CONTAINERS = "response", "Event", "Object", "Attribute"
_MISP_FAMILY_TAG = re.compile(r'misp-galaxy:(?:malpedia|botnet|mitre-malware|rat|tool)="(.+)"')
_STIX_PEER_PATHS = {
    *(f"{kind}:value" for kind in ("ipv4-addr", "ipv6-addr", "domain-name", "url")),
    "network-traffic:dst_ref.value",
}


def read_records(text: str) -> list[Record] | None:
    """Return the records of the feed `text`, or None if it is a plain list."""
    uncommented = re.sub(r"(?m)^(#|//|```).*", "", text)
    if not re.match(r"\s*(\{|\[\s*[{\]])", uncommented):
        return _read_table(text.split("\n"))
    try:
        document = json.loads(uncommented)
    except ValueError:
        if not re.search(r"(?m)^\{.*\} *\n", uncommented):
            raise ValueError("its JSON is incomplete or invalid") from None
        document = list(map(_parse_json_line, filter(str.strip, uncommented.split("\n"))))
    if isinstance(document, dict) and "objects" in document:
        return list(_iter_stix_records(document["objects"]))
    return list(_iter_json_records(document, None))


def _read_table(lines: list[str]) -> list[Record] | None:
    """Read Zeek's intel format, or a CSV file whose header may be a comment."""
    lines = [line for line in lines if line.strip(" \t,;")]
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        header = re.sub(r'^\W*#(fields)?|"', "", line.lower()).strip()
        delimiter = max("\t,;|", key=header.count)
        columns = [column.strip().replace(" ", "_") for column in header.split(delimiter)]
        if len(columns) > 1 and _FEED_COLUMNS.intersection(columns):
            # Each row is parsed alone, so that an unclosed quote cannot consume the next rows.
            rows = (row for row in lines[index:] if row != line and row.lstrip(' "')[:1] != "#")
            return [dict(zip(columns, split_line(row, delimiter), strict=False)) for row in rows]
    return None


def _parse_json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return {}


def _iter_json_records(node: Any, family: str | None) -> Iterator[Record]:
    """Yield the objects in `node`. A MISP attribute inherits the `family` tag of its event."""
    if isinstance(node, list):
        for item in node:
            yield from _iter_json_records(item, family)
    elif not isinstance(node, dict):
        yield {}
    elif node.get("type") != "metadata":  # the last line of Spamhaus DROP
        tags = node["Tag"] if isinstance(node.get("Tag"), list) else []
        names = (str(tag.get("name")) for tag in tags if isinstance(tag, dict))
        family = next((m[1] for name in names if (m := _MISP_FAMILY_TAG.fullmatch(name))), family)
        if "value" not in node and node.keys() & _MISP_CONTAINERS:
            yield from _iter_json_records([node.get(key, []) for key in _MISP_CONTAINERS], family)
        else:
            yield {"family": family} | {key.lower(): value for key, value in node.items()}


def _iter_stix_records(objects: list[Any]) -> Iterator[Record]:
    objects = [item for item in objects if isinstance(item, dict)]
    malware = {
        item.get("id"): item.get("name") for item in objects if item.get("type") == "malware"
    }
    families = {
        item.get("source_ref"): malware[item["target_ref"]]
        for item in objects
        if item.get("relationship_type") == "indicates" and item.get("target_ref") in malware
    }
    for item in objects:
        if item.get("type") == "indicator":
            for value in _list_stix_peers(str(item.get("pattern"))) or [""]:
                yield item | {"type": None, "value": value, "family": families.get(item.get("id"))}


def _list_stix_peers(pattern: str) -> list[str]:
    """Return the peers in `pattern`, unless it needs several observations to match."""
    from stix2patterns.exceptions import ParseException
    from stix2patterns.v21.pattern import Pattern

    try:
        inspection = Pattern(pattern).inspect()
    except ParseException:
        return []
    return [
        value
        for kind, comparisons in inspection.comparisons.items()
        for path, operator, operand in comparisons
        if f"{kind}:{'.'.join(map(str, path))}" in _STIX_PEER_PATHS
        and operator in ("=", "IN", "ISSUBSET")
        and inspection.observation_ops <= {"OR"}
        for value in re.findall(r"'((?:\\.|[^'\\])*)'", operand)
    ]
