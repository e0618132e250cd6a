"""Baselines for comparison with federated training.

Each function in `BASELINES` takes a resolved plan, and returns one array of test-set class
probabilities for each model that it trains.
"""

import math

import numpy as np
import polars as pl

from fedids_base.seeds import create_rng
from fedids_common.features import Pipeline
from fedids_common.plan import Plan, get_class_names
from fedids_common.tensors import Array, compute_softmax
from fedids_common.training.architecture import Architecture
from fedids_common.training.examples import Examples
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import get_shared_trainer
from fedids_common.training.training_task import TrainingTask
from fedids_local.partitioning import FederatedDataset

FOREST_TREE_COUNT = 100
MIN_LOCAL_EPOCHS, MIN_LOCAL_STEPS = 20, 100
_LOOKUP_COLUMNS = ["id.resp_p", "conn_state"]


def predict_with_pooled_trees(plan: Plan, federation: FederatedDataset) -> list[Array]:
    from sklearn.ensemble import HistGradientBoostingClassifier

    pipeline = Pipeline.from_plan(plan)  # not fitted, because trees need no scaling
    train = Examples.from_flows(federation.train, plan, pipeline)
    # Without L2 regularisation, a rare class makes the boosting diverge.
    trees = HistGradientBoostingClassifier(
        l2_regularization=1, early_stopping=False, random_state=0
    )
    return [trees.fit(train.x, train.y).predict_proba(pipeline.transform(federation.test))]


def predict_with_federated_forest(plan: Plan, federation: FederatedDataset) -> list[Array]:
    """Fit a random forest at each site, and weight its size and its vote by the row count."""
    from sklearn.ensemble import RandomForestClassifier

    pipeline = Pipeline.from_plan(plan)
    test = pipeline.transform(federation.test)
    votes, row_count = np.zeros((len(test), len(plan.found.classes))), len(federation.train)
    for name, flows in federation.sites.items():
        train, weight = Examples.from_flows(flows, plan, pipeline), len(flows) / row_count
        seed = int(create_rng(plan.seed, "forest", name).integers(2**32))
        forest = RandomForestClassifier(math.ceil(FOREST_TREE_COUNT * weight), random_state=seed)
        votes[:, np.unique(train.y)] += weight * forest.fit(train.x, train.y).predict_proba(test)
    return [votes]


def predict_with_local_models(plan: Plan, federation: FederatedDataset) -> list[Array]:
    """Fit a separate pipeline and network at each site, without any aggregation."""
    local, test, predictions = plan.local, federation.test, []
    for name, flows in federation.sites.items():
        pipeline = fit_pipeline(plan, flows)
        train = Examples.from_flows(flows, plan, pipeline)
        if len(set(train.y)) == 1:
            predictions.append(np.eye(len(plan.found.classes))[np.repeat(train.y[0], len(test))])
            continue
        batch_count = math.ceil(len(train) / local.batch_size)
        epochs = max(MIN_LOCAL_EPOCHS, math.ceil(MIN_LOCAL_STEPS / batch_count))
        rng = create_rng(plan.seed, "alone", name)
        architecture = Architecture.from_plan(plan, pipeline.width)
        trainer = get_shared_trainer(architecture, Optimiser.from_plan(plan), "cpu")
        settings = epochs, local.batch_size, local.learning_rate, rng
        task = TrainingTask(train.x, train.y, *settings, compiled=trainer.is_installed)
        result = trainer.fit(ModelSpec(architecture, plan.seed).get_initial_weights(), task)
        logits = trainer.model_spec.compute_logits(result.weights, pipeline.transform(test))
        predictions.append(compute_softmax(logits))
    return predictions


def score_trivial_baselines(plan: Plan, federation: FederatedDataset) -> dict[str, float | None]:
    """Return the accuracy of the majority class, overall and per port and connection state."""
    train, test = federation.train, federation.test
    expected, train_classes = get_class_names(test, plan), get_class_names(train, plan)
    majority_class, lookup_accuracy = train_classes.mode().sort()[0], None
    if set(_LOOKUP_COLUMNS) <= set(train.columns):
        groups = train.with_columns(train_classes).group_by(_LOOKUP_COLUMNS)
        table, keys = groups.agg(pl.col("class").mode().min()), test.select(_LOOKUP_COLUMNS)
        matches = keys.join(table, _LOOKUP_COLUMNS, "left", nulls_equal=True, maintain_order="left")
        lookup_accuracy = (matches["class"].fill_null(majority_class) == expected).sum() / len(test)
    return {"majority": (expected == majority_class).sum() / len(test), "lookup": lookup_accuracy}


def fit_pipeline(plan: Plan, flows: pl.DataFrame) -> Pipeline:
    pipeline = Pipeline.from_plan(plan)
    for stage in pipeline.stages:
        pipeline = pipeline.with_fitted(stage.fit(pipeline.transform(flows)))
    return pipeline


BASELINES = {
    "trees": predict_with_pooled_trees,
    "forest": predict_with_federated_forest,
    "alone": predict_with_local_models,
}
