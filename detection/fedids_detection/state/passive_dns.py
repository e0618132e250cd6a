"""The table `passive_dns`: the names by which devices reached addresses, in DNS, TLS or HTTP."""

import math

import polars as pl
from polars import col

from fedids_detection.enrichment.columns import decode_nat64, hash_columns
from fedids_detection.state.calendar import Day
from fedids_detection.state.table import Table, is_among

# The outer name of Encrypted Client Hello, which stands for all of a provider's tenants.
_ECH_OUTER_NAME = r"^(cloudflare-ech\.com|([\w-]+[.-])?ech\.(fastly|akamai|cloudflare)\.\w+)$"


def attach_names(table: Table, flows: pl.DataFrame, names: pl.DataFrame, day: Day) -> pl.DataFrame:
    """Add to `flows` the latest `name` of each address, and record `names` in `table`.

    `is_own_name` is false where only another device used the name, as a site's resolver does.
    """
    stored = table.frame.filter(is_among("address", flows["address"].unique()))
    # A flow is logged late, so a stored name precedes it even if it was refreshed since.
    timeline = stored.sort("last_seen", "name").with_columns(end=-math.inf)
    if names.height:
        answers = _select_answers(table, names)
        table.merge(answers.with_columns(last_seen="end", days=pl.lit(day.bit, pl.Int64)))
        timeline = pl.concat([timeline[answers.columns], answers])
    if timeline.is_empty():
        return flows.with_columns(name=pl.lit(None, pl.String), is_own_name=False)
    keys = {"own": hash_columns("device", "address"), "site": hash_columns("address")}
    left, right = flows.select("end", **keys), timeline.select("end", "name", **keys)
    own, site = (
        left.join_asof(right, on="end", by=key, check_sortedness=False)["name"] for key in keys
    )
    return flows.with_columns(name=own.fill_null(site), is_own_name=own.is_not_null())


def _select_answers(table: Table, names: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each address that one of `names` stood for."""
    name = col("name")
    is_usable = name.str.contains(r"\.[a-z][\w-]*$") & ~name.str.contains(_ECH_OUTER_NAME)
    answers = (
        names.select("device", "name", "end", "answers", is_resolved=col("log") == "dns")
        .filter(is_usable)
        .select(pl.exclude("answers"), address=col("answers").str.split(","))
        .explode("address")
        .filter(col("address").str.contains(r"^[\d.]+$|:"))
    )
    answers = answers.with_columns(decode_nat64(answers["address"]))
    if answers["is_resolved"].all():
        return answers
    # DNS outranks a name that only TLS or HTTP gave for the same address, which may be a front.
    stored = table.frame.filter("is_resolved", is_among("address", answers["address"].unique()))
    rows = pl.concat([stored.with_columns(end=-math.inf)[answers.columns], answers])
    resolved_at = pl.when("is_resolved").then("end").min()
    is_address_resolved = resolved_at.over("device", "address") <= col("end")
    is_name_resolved = resolved_at.over("device", "address", "name") <= col("end")
    is_front = is_address_resolved & ~is_name_resolved.fill_null(False)
    return rows.filter(~is_front.fill_null(False) & col("end").is_finite())
