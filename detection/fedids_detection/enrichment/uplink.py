"""Detection of failed flows, and of retries during an uplink outage."""

from dataclasses import dataclass, field

import polars as pl
from polars import col

MIN_DEAD_SERVERS = 3  # on standard ports, since the last answer to any device
_PROBE_SCHEMA = {"ipv6": pl.Boolean, "device": pl.Int64, "address": pl.String}


@dataclass
class UplinkState:
    is_one_sided: bool = False  # the capture holds one direction only
    has_worked: bool = False  # some device has had an answer
    probes: list[tuple[bool, int, str]] = field(default_factory=list)  # since the last answer


def add_failures(state: UplinkState, flows: pl.DataFrame) -> pl.DataFrame:
    """Add `failed` and `answered`. In a one-sided capture, silence outside TCP proves nothing."""
    sign = pl.when("one_sided").then(True).when(col("resp_pkts") > 0).then(False)
    is_one_sided = pl.when("outbound").then(sign).forward_fill().fill_null(state.is_one_sided)
    flows = flows.with_columns(is_one_sided=is_one_sided)
    state.is_one_sided = flows["is_one_sided"][-1] if flows.height else state.is_one_sided
    is_unobserved = col("is_one_sided") & col("outbound") & ~col("tcp")
    return flows.with_columns(
        failed=col("refused") | (col("silent") & ~is_unobserved),
        answered=col("one_sided") | ((col("resp_pkts") > 0) & ~col("refused")).fill_null(False),
    )


def add_outages(state: UplinkState, flows: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    """Add `outage`: no device gets answers in this IP version, and this one has tried enough.

    A device that has never had an answer while others have is blocked rather than cut off, and is
    exempt only on standard ports.
    """
    is_answered = col("outbound") & col("answered")
    # A period lasts from one answer to the next, in each IP version.
    ipv6_period, ipv4_period = ((is_answered & v).cum_sum() for v in (col("ipv6"), ~col("ipv6")))
    rows = flows.select(
        *_PROBE_SCHEMA,
        *("end", "standard_port"),
        is_probe=col("outbound") & col("failed") & col("standard_port"),
        row=pl.int_range(pl.len()),
        period=pl.when("ipv6").then(ipv6_period).otherwise(ipv4_period).cast(pl.Int64),
        has_worked=is_answered.cum_max() | state.has_worked,
    )
    last_ipv6, last_ipv4 = flows.select(six=ipv6_period.last(), four=ipv4_period.last()).row(0)
    state.has_worked = rows["has_worked"][-1]
    if not (state.probes or rows["is_probe"].any()):
        return flows.with_columns(outage=False)
    group = ["ipv6", "period", "device"]
    carried = pl.DataFrame(state.probes, _PROBE_SCHEMA, orient="row").with_columns(
        row=pl.lit(-1, pl.Int64), period=pl.lit(0, pl.Int64)
    )
    probes = pl.concat([carried, rows.filter("is_probe")[carried.columns]])
    probes = probes.unique([*group, "address"], keep="first", maintain_order=True)
    is_current = col("period") == pl.when("ipv6").then(last_ipv6).otherwise(last_ipv4)
    current = probes.filter(is_current).group_by(group).head(MIN_DEAD_SERVERS)
    state.probes = current[list(_PROBE_SCHEMA)].rows()
    starts = probes.group_by(group).agg(
        since=col("row").get(MIN_DEAD_SERVERS - 1, null_on_oob=True)
    )
    if (starts := starts.drop_nulls()).is_empty():
        return flows.with_columns(outage=False)
    starts = starts.join(devices.select("first_answer", device="id"), "device", "left")
    is_blocked = col("has_worked") & (col("first_answer") > col("end")).fill_null(True)
    is_exempt = (col("row") >= col("since")) & (col("standard_port") | ~is_blocked)
    rows = rows.join(starts, group, "left", maintain_order="left")
    return flows.with_columns(
        outage=rows.select(is_exempt.fill_null(False)).to_series() & flows["failed"]
    )
