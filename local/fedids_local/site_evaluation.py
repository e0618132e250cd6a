"""The evaluation of a local federation's sites, each on its own test rows with its own model."""

from typing import Any, cast

import numpy as np
import polars as pl

from fedids_base.seeds import create_rng
from fedids_common.model.acceptance import find_failure
from fedids_common.model.scoring import Metrics, evaluate_scores
from fedids_common.model.site_metrics import SiteResults, summarize_sites
from fedids_common.plan import Plan, get_class_names
from fedids_common.tensors import Array
from fedids_local.partitioning import SITE_COLUMN, FederatedDataset, drop_repeats
from fedids_local.splitting import group_indices
from fedids_server.run.run import RunOutput


def assign_test_rows(test: pl.DataFrame, dataset: FederatedDataset, plan: Plan) -> dict[str, Array]:
    """Return the indices of each site's rows of `test`, omitting the sites that have none.

    Unless the rows name their sites, each class is divided as its training rows were before any
    attack poisoned them.
    """
    if SITE_COLUMN in test:
        return group_indices(test[SITE_COLUMN])
    sites = dataset.sites | dataset.unpoisoned
    train_classes = get_class_names(pl.concat(sites.values()), plan)
    train_owners = np.repeat(np.arange(len(sites)), list(map(len, sites.values())))
    classes, rng = get_class_names(test, plan), create_rng(0, "test sites")
    site_indices = np.zeros(len(test), int)
    for name in classes.drop_nulls().unique().sort():
        rows = rng.permutation((classes == name).arg_true().to_numpy())
        candidates = train_owners[(train_classes == name).arg_true()]
        candidates = candidates if len(candidates) else train_owners
        quantiles = (np.arange(len(rows)) + 0.5) / len(rows)
        site_indices[rows] = candidates[(quantiles * len(candidates)).astype(int)]
    return group_indices(pl.Series(list(sites)).gather(site_indices))


def predict_at_sites(output: RunOutput, dataset: FederatedDataset, flows: pl.DataFrame) -> Array:
    """Return the class probabilities of `flows`, each row under the model of its site."""
    model = output.model
    if not output.site_models:
        return model.predict_probabilities(flows)
    probabilities = np.empty((len(flows), len(model.classes)))
    for name, rows in assign_test_rows(flows, dataset, model.header.plan).items():
        probabilities[rows] = output.site_models.get(name, model).predict_probabilities(flows[rows])
    return probabilities


def evaluate_at_sites(output: RunOutput, dataset: FederatedDataset, flows: pl.DataFrame) -> Metrics:
    """Return the pooled metrics of `predict_at_sites`, or `{}` if there is no classifier."""
    model = output.model
    if not output.site_models:
        return model.evaluate([flows]) if model.has_classifier else {}
    usable = flows.filter(model.get_usable_mask(flows))
    y, classes = model.encode_classes(get_class_names(usable, model.header.plan))
    probabilities = predict_at_sites(output, dataset, usable)
    metrics = evaluate_scores(y, probabilities, classes, model.header.threshold)
    return metrics | {"rows_left_out": len(flows) - len(usable)}


def add_test_metrics(output: RunOutput, dataset: FederatedDataset) -> None:
    """Add to `output.metrics` the scores that need the sites' flows or models."""
    metrics, plan = cast(dict[str, Any], output.metrics), output.model.header.plan
    if output.site_models:  # the server has scored only the validation sets
        pooled = evaluate_at_sites(output, dataset, dataset.test)
        held_back = {key: value for key, value in metrics.items() if key in pooled} or None
        metrics |= {**pooled, "evaluated_on": "test", "held_back": held_back}
        metrics["failure"] = find_failure(pooled)
    unseen = drop_repeats(dataset.test, dataset.train)
    unseen_metrics = evaluate_at_sites(output, dataset, unseen) if len(unseen) else None
    metrics["without_repeats"] = unseen_metrics or None
    # Dividing the test rows by class would reveal a private run's exact class counts.
    is_hidden = plan.privacy.secure or (plan.privacy.epsilon and SITE_COLUMN not in dataset.test)
    if output.model.has_classifier and dataset.has_site_tests and not is_hidden:
        metrics |= _evaluate_each_site(output, dataset)


def _evaluate_each_site(output: RunOutput, dataset: FederatedDataset) -> SiteResults:
    model, header = output.model, output.model.header
    test = dataset.test.filter(model.get_usable_mask(dataset.test))
    probabilities = predict_at_sites(output, dataset, test)
    y, classes = model.encode_classes(get_class_names(test, header.plan))
    by_site = {
        name: evaluate_scores(y[rows], probabilities[rows], classes, header.threshold)
        for name, rows in assign_test_rows(test, dataset, header.plan).items()
        if name in dataset.sites
    }
    return summarize_sites(by_site, "test", fallback=output.metrics["per_site"])
