"""The acceptance policy for models, applied to a site's validation set."""

from pathlib import Path

from fedids_client.dataset import FlowSource, LocalDataset
from fedids_common.model.acceptance import find_site_regression
from fedids_common.model.file import Model


def find_local_regression(
    old_path: Path, new: Model, source: FlowSource, name: str, max_rows: int | None
) -> str:
    plan = new.header.plan
    plan = plan.with_overrides(max_rows=min(plan.max_rows, max_rows or plan.max_rows))
    return find_site_regression(
        old_path, new, lambda: LocalDataset.sample(source, plan, name).validation
    )
