"""The mapping of labels to the classes of a task."""

import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.labels import normalize_label
from fedids_flows.conversion.values import format_cell
from fedids_flows.schema import BENIGN, LABEL_COLUMNS, MALICIOUS

type Grouping = Mapping[str, Sequence[str]]  # each class, and the prefixes of its families

# This covers IoT-23, CICIoT2023 and N-BaIoT.
DEFAULT_GROUPING: dict[str, tuple[str, ...]] = {
    "dos": ("DDoS", "DoS", "Mirai", "Gafgyt"),
    "probe": (
        *("PartOfAHorizontalPortScan", "PortScan", "Okiru", "Recon", "VulnerabilityScan"),
        *("MITM", "DNS_Spoofing", "Spoofing", "DictionaryBruteForce", "BruteForce", "Scanning"),
        *("Fingerprinting", "OS_Fingerprinting", "Password", "FTP-Patator", "SSH-Patator"),
    ),
    "web-attack": (
        *("SqlInjection", "XSS", "CommandInjection", "Uploading", "BrowserHijacking"),
        *("Backdoor", "Malware", "WebAttack", "Injection"),
    ),
    "botnet": ("C&C", "Attack", "FileDownload", "Torii", "HeartBeat", "Bot"),
}


def load_grouping(path: str | Path) -> dict[str, tuple[str, ...]]:
    """Load the TOML file at `path`, which has lines such as `dos = ["DDoS", "Mirai"]`."""
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
        if (version := table.pop("version", 1)) != 1:
            raise ValueError(f"version must be 1, got {format_cell(version)}")
        class_by_prefix: dict[str, str] = {}
        for class_name, prefixes in table.items():
            if class_name.lower() == BENIGN:
                raise ValueError(f"the class name {class_name} is reserved")
            if not isinstance(prefixes, list) or not prefixes:
                raise ValueError(f"{class_name} is not a list of names")
            for prefix in prefixes:
                if not isinstance(prefix, str) or not _normalize_prefix(prefix):
                    raise ValueError(f"{format_cell(prefix)} in {class_name} is not a name")
                if class_by_prefix.setdefault(_normalize_prefix(prefix), class_name) != class_name:
                    raise ValueError(f"{prefix} is in two classes")
        if not table:
            raise ValueError("it defines no class")
    except (OSError, ValueError, RecursionError) as error:
        raise FedidsError(
            f'Cannot use {path} as a grouping ({error}); write lines such as dos = ["DDoS"].'
        ) from error
    return {class_name: tuple(prefixes) for class_name, prefixes in table.items()}


def map_labels_to_classes(
    flows: pl.DataFrame, task: str, grouping: Grouping | None = None
) -> pl.Series:
    """Return the class in `task` of each of `flows`, or null for an unlabelled flow."""
    if task == "binary":
        return flows["label"].alias("class")
    if task not in ("four-class", "family"):
        raise FedidsError(f"task must be binary, four-class or family, got {task!r}.")
    is_malicious = flows["label"] == MALICIOUS
    families = flows["family"].filter(is_malicious)
    if missing_count := families.null_count():
        raise FedidsError(
            f"The {task} task needs each malicious flow's family, and {missing_count:,} have none",
            "use --task binary, or map the column with --column NAME=family.",
        )
    names, grouping = flows["family"], grouping or DEFAULT_GROUPING
    if task == "four-class":
        names = names.replace({name: _find_class(name, grouping) for name in sorted(set(families))})
    return names.zip_with(is_malicious.fill_null(False), flows["label"]).alias("class")


def has_class(flows: pl.DataFrame, task: str, grouping: Grouping | None = None) -> pl.Series:
    """Return a mask of the `flows` to which `map_labels_to_classes` can assign a class."""
    covered = []
    for pair in flows.select("label", "family").unique().drop_nulls("label").iter_slices(1):
        with suppress(FedidsError):
            map_labels_to_classes(pair, task, grouping)
            covered.append(pair.row(0))
    pairs = pl.DataFrame(covered, LABEL_COLUMNS, orient="row").with_columns(covered=True)
    joined = flows.select(*LABEL_COLUMNS).join(
        pairs, list(LABEL_COLUMNS), "left", nulls_equal=True, maintain_order="left"
    )
    return joined["covered"].fill_null(False)


def _find_class(family: str, grouping: Grouping) -> str:
    """Return the class in `grouping` that has the longest prefix of `family`."""
    matches = [
        (len(_normalize_prefix(prefix)), class_name)
        for class_name, prefixes in grouping.items()
        for prefix in prefixes
        if _normalize_prefix(family).startswith(_normalize_prefix(prefix))
    ]
    if not matches:
        remedy = "add it to a --grouping file, or choose another --task."
        raise FedidsError(f"No class covers the family {family!r}", remedy)
    return max(matches)[1]


def _normalize_prefix(name: str) -> str:
    return normalize_label(name).replace("-", "")
