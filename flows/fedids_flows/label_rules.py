"""Labels for a site without labelled data, from --clean periods and --known-bad addresses."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.values import convert_column
from fedids_flows.indicators import IndicatorSet
from fedids_flows.networks import Network, NetworkSet, parse_network
from fedids_flows.schema import BENIGN, MALICIOUS

log = logging.getLogger(__name__)
_ALL_TIME = (-math.inf, math.inf)
_ADDRESS_COLUMNS = ("id.orig_h", "id.resp_h")


@dataclass(frozen=True)
class LabelRules:
    """A known-bad address overrides the log's own label, which overrides a clean period."""

    clean_periods: tuple[tuple[float, float], ...] = ()
    known_bad: NetworkSet | None = None
    _subnets: list[Network] = field(default_factory=list)  # of known_bad; cleared after a warning

    @classmethod
    def from_options(
        cls,
        clean: Sequence[str] | None,
        known_bad: Sequence[Path] | None,
        home_networks: Sequence[Network] = (),
        skips_bad_feeds: bool = False,
    ) -> Self:
        fallback = IndicatorSet() if skips_bad_feeds else None
        indicators = IndicatorSet.from_files(known_bad or (), home_networks, fallback)
        # A flow has no host name, so the listed domains cannot match.
        networks = [entry for entry in indicators.entries if not isinstance(entry, str)]
        subnets = [network for network in networks if network.num_addresses > 1]
        periods = tuple(map(_parse_period, clean or ()))
        return cls(periods, indicators.networks if indicators else None, subnets)

    @property
    def declares_clean(self) -> bool:
        return bool(self.clean_periods)

    def __call__(self, flows: pl.DataFrame) -> pl.DataFrame:
        label = pl.col("label")
        if _ALL_TIME in self.clean_periods:
            label = label.fill_null(BENIGN)
        elif self.clean_periods:
            _require_columns(flows, ["ts"], "--clean FROM..TO")
            is_clean = (pl.col("ts").is_between(*period, "left") for period in self.clean_periods)
            label = label.fill_null(pl.when(pl.any_horizontal(is_clean)).then(pl.lit(BENIGN)))
        if self.known_bad:
            _require_columns(flows, _ADDRESS_COLUMNS, "--known-bad")
            source, destination = (self.known_bad.contains(flows[c]) for c in _ADDRESS_COLUMNS)
            label = pl.when(source | destination).then(pl.lit(MALICIOUS)).otherwise(label)
            if self._subnets and len(flows) >= 100 and source.sum() > 0.9 * len(flows):
                self._warn_if_subnet_listed(flows["id.orig_h"].filter(source).mode()[0])
        return flows.with_columns(label=label)

    def _warn_if_subnet_listed(self, address: str) -> None:
        """Warn about a public subnet that originates nearly all flows, since it may be the site."""
        if subnet := next(filter(parse_network(address).overlaps, self._subnets), None):
            self._subnets.clear()
            log.warning(
                "Nearly all flows come from --known-bad addresses and are labelled malicious; if "
                "%s is the site's own network, remove it from the list.",
                subnet,
            )


def _require_columns(flows: pl.DataFrame, columns: Sequence[str], option: str) -> None:
    if missing := " and ".join(column for column in columns if column not in flows.columns):
        raise FedidsError(f"{option} needs {missing}, which the data lacks", "see --column.")


def _parse_period(text: str) -> tuple[float, float]:
    if text.strip().lower() == "all":
        return _ALL_TIME
    start_text, separator, end_text = (part.strip() for part in text.partition(".."))
    try:
        start = parse_time(start_text) if start_text else -math.inf
        end = parse_time(end_text, is_end=True) if end_text else math.inf
        if not separator:
            raise ValueError
    except ValueError:
        raise FedidsError(
            f"--clean {text} is not a period; write `all`, or FROM..TO with the year first, as "
            "in 2024-03-01..2024-03-07 or 2024-03-01T08:00+01:00..2024-03-01T17:00+01:00."
        ) from None
    if start >= end:
        raise FedidsError(f"--clean {text} ends before it begins; put the earlier time first.")
    return start, end


def parse_time(text: str, *, is_end: bool = False) -> float:
    """Parse `text` as epoch seconds, or raise ValueError. With `is_end`, a date means its end."""
    values, problems = convert_column("ts", pl.Series([text]))
    if problems or values[0] is None or re.fullmatch(r"\d{4}|\d{8}", text):  # a date or seconds
        raise ValueError(f"{text!r} is not an unambiguous time")
    return float(values[0]) + 86400 * bool(is_end and re.fullmatch(r"\d{4}[-/]\d\d[-/]\d\d", text))
