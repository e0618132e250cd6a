"""Parsing of labels as public data sets spell them."""

import re
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_flows.conversion.values import format_cell, normalize_cell, normalize_integer
from fedids_flows.schema import BENIGN, MALICIOUS

MAX_FAMILY_LENGTH = 100

_KEYWORDS = (BENIGN, "normal", MALICIOUS, "background")
_BENIGN = re.compile(
    r"(benign|normal|legit).*|0|false|f|no|n|negative|clean|good|safe|ok|harmless"
    r"|no[nt]?-?(malicious|malware|attack|anomal|threat|botnet|intrusion).*"
)
_MALICIOUS = re.compile(r"malicious|1|true|t|yes|y|positive|bad|anomaly|anomalous|abnormal")
_UNLABELLED = re.compile(
    r"(background|unknown|unlabel|not-label|no-label|unclassified|undefined|suspicious).*"
    r"|unsure|uncertain|other|tbd|todo|pending|"
)


@lru_cache(maxsize=4096)
def parse_label(label: str | None, detail: str | None) -> tuple[str | None, str | None]:
    """Return (label, family) for a row's `label` and `detail` cells, or raise ValueError."""
    parts = re.split(r"\s{2,}", (label or "").strip())
    if len(parts) == 3 or (len(parts) == 2 and not normalize_cell(parts[0])):
        label = " ".join(filter(normalize_cell, parts[1:]))  # the first part is tunnel_parents
    name, family = normalize_label(label), normalize_label(detail)
    if _UNLABELLED.fullmatch(name):
        return parse_label(family, None) if family and not name else (None, None)
    if _BENIGN.fullmatch(name):
        return BENIGN, None
    if re.fullmatch(r"-?\d+", name) and name != "1":
        raise FedidsError(
            f"the label {format_cell(label)} is a code of unknown meaning; "
            "use names, or 0 for benign and 1 for malicious."
        )
    if name.startswith("malicious-"):  # Kaggle's `Malicious   C&C|Torii`
        family = f"{name}-{family}".rstrip("-")
    elif not _MALICIOUS.fullmatch(name):
        # A typo must not turn a benign flow into an attack of the family "bening".
        if get_close_matches(name[:20], _KEYWORDS, cutoff=0.7):
            raise ValueError(f"the label {format_cell(label)} looks misspelled")
        if set(_KEYWORDS) & set(name.split("-")) or not re.fullmatch(r"[a-z][a-z0-9&-]+", name):
            raise ValueError(f"the label {format_cell(label)} is neither benign nor an attack name")
        family = _extract_family(family) or name
    family = _extract_family(family)
    if len(family) > MAX_FAMILY_LENGTH:
        raise ValueError(f"the family {format_cell(family)} is over {MAX_FAMILY_LENGTH} characters")
    return MALICIOUS, family or None


def get_label_from_path(path: Path) -> str:
    """Return the label in a `path` such as `1.mirai.syn.csv` or `gafgyt_attacks/combo.csv`."""
    stem = re.sub(r"(?i)(\.(csv|tsv|parquet|json|log|pcap|gz|xz|bz2|zst))+$", "", path.name)
    stem = re.sub(r"^[\d-]+|[\d-]+$", "", normalize_label(stem))
    directory_name = normalize_label(path.absolute().parent.name)
    if re.search(r"(?<!no-)(?<!non-)(?<!not-)\b(benign|normal)(traffic)?\b", stem):
        return BENIGN
    if re.fullmatch("(benign|normal)(-traffic|-final)?", directory_name):
        return BENIGN
    if match := re.fullmatch("(.+)-attacks", directory_name):
        return f"{match[1]}-{stem}"
    return stem or directory_name


def _extract_family(name: str) -> str:
    """Return `name` without its label prefix, or "" if it does not identify an attack."""
    name = normalize_label(re.sub(r"^(malicious-|flow-|from-|to-)+", "", name))
    is_label = any(pattern.fullmatch(name) for pattern in (_BENIGN, _MALICIOUS, _UNLABELLED))
    return "" if is_label or name.lstrip("-").isdigit() else name


def normalize_label(cell: str | None) -> str:
    """Return `cell` in lower case, with hyphens between its words."""
    text = normalize_integer(normalize_cell(cell or "") or "").casefold()
    if re.fullmatch(r"-?\d+", text):
        return text
    text = re.sub(r"[^\w&]+", "-", text.replace("_", " ")).strip("-")
    return re.sub(r"^(flow-|from-|to-)+", "", text)  # CTU-13's `flow=From-Botnet-V42`
