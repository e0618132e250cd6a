"""The protocol that leaves one attack family out of training, and tests on that family alone."""

from dataclasses import replace

import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.plan import MAX_CLASSES, MIN_ROWS, Plan
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_flows.schema import BENIGN, MALICIOUS
from fedids_local.partitioning import SITE_COLUMN, FederatedDataset


def list_families(flows: pl.DataFrame) -> list[str]:
    families = flows.filter(label=MALICIOUS)["family"].drop_nulls().unique().sort().to_list()
    if not 0 < len(families) <= MAX_CLASSES:
        cause = f"hold_out='family' needs 1 to {MAX_CLASSES} attack families, got {len(families)}"
        raise FedidsError(cause, "map the column that names them with --column NAME=family.")
    return families


def move_family_to_test(
    federation: FederatedDataset, plan: Plan, family: str, *, has_own_test: bool
) -> FederatedDataset:
    """Remove `family` from the sites and the validation set, and other attacks from the test set.

    The sites' rows of `family` join the test set, unless the user supplied it (`has_own_test`).
    """
    assert federation.validation is not None
    is_held_out = pl.col("family").eq_missing(family) & (pl.col("label") == MALICIOUS)
    validation, parts = federation.validation, [federation.test]
    if not has_own_test:
        named = (f.with_columns(**{SITE_COLUMN: pl.lit(n)}) for n, f in federation.sites.items())
        parts += [flows.filter(is_held_out) for flows in (*named, validation)]
    test = pl.concat(flows.select(federation.test.columns) for flows in parts)
    test = test.filter(is_held_out | (pl.col("label") == BENIGN))
    if test.filter(is_held_out).is_empty():
        raise FedidsError(f"The test set has no usable flows of the family {family}.")
    remaining = ((name, flows.filter(~is_held_out)) for name, flows in federation.sites.items())
    sites = {name: flows for name, flows in remaining if len(flows) >= MIN_ROWS}
    result = replace(federation, sites=sites, test=test, validation=validation.filter(~is_held_out))
    resolve_plan_from_flows(plan, result.train)  # raises if a classifier is left with one class
    return result
