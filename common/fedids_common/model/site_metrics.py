"""The metrics of each site, and the choice of the worst site."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from fedids_common.model.scoring import Metrics


class SiteResults(TypedDict, total=False):
    per_site: dict[str, dict[str, Any]]
    worst_site: dict[str, Any] | None  # an entry of `per_site`, with its `name`


def summarize_sites(
    by_site: Mapping[str, Metrics], evaluated_on: str, fallback: Mapping[str, Any] | None = None
) -> SiteResults:
    """Rank `by_site` by balanced accuracy, which a few missed attacks lower at a large site too.

    `fallback` is an earlier `per_site`, which supplies the sites that `by_site` lacks.
    """
    per_site: dict[str, dict[str, Any]] = dict(fallback or {})
    for name, metrics in sorted(by_site.items()):
        confusion = np.array(metrics["confusion_matrix"])
        support = confusion.sum(1)
        balanced = float(np.mean(confusion.diagonal()[support > 0] / support[support > 0]))
        undefined = dict.fromkeys(() if support[1:].any() else ("precision", "recall", "f1"))
        if not support[0]:
            undefined |= {"benign_fpr": None, "fpr": metrics["fpr"] if len(support) > 2 else None}
        per_site[name] = {**metrics, **undefined}
        per_site[name] |= {"balanced_accuracy": balanced, "evaluated_on": evaluated_on}
    worst = min(per_site, key=lambda name: per_site[name]["balanced_accuracy"], default=None)
    worst_site = None if worst is None else {"name": worst, **per_site[worst]}
    return {"per_site": per_site, "worst_site": worst_site}
