"""Column transformations applied to a federation's flows. Each preserves the rows and order."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from fedids_common.features.linear import PCA_COMPONENT_COUNT
from fedids_common.plan import Plan
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_flows.schema import LABEL_COLUMNS
from fedids_local.partitioning import FederatedDataset
from fedids_study.baselines import fit_pipeline

type _View = tuple[Plan, FederatedDataset]
type _Transform = Callable[[pl.DataFrame], pl.DataFrame]


def remove_addresses(plan: Plan, federation: FederatedDataset) -> _View:
    constants = [pl.lit("0.0.0.0").alias(column) for column in ("id.orig_h", "id.resp_h")]
    return plan, _map_flows(federation, lambda flows: flows.with_columns(constants))


def encode_with_autoencoder(plan: Plan, federation: FederatedDataset) -> _View:
    """Replace the features by the bottleneck of an autoencoder fitted on all training flows."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor

    train = federation.train
    pipeline = fit_pipeline(resolve_plan_from_flows(plan, train), train)
    x, widths, seed = pipeline.transform(train), (32, PCA_COMPONENT_COUNT, 32), plan.seed % 2**32
    network = MLPRegressor(
        hidden_layer_sizes=widths, activation="tanh", max_iter=50, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(x, x)

    def encode_flows(flows: pl.DataFrame) -> pl.DataFrame:
        activations = pipeline.transform(flows)
        for weights, bias in zip(network.coefs_[:2], network.intercepts_[:2], strict=True):
            activations = np.tanh(activations @ weights + bias)
        return pl.DataFrame(activations, orient="row").hstack(flows.select(list(LABEL_COLUMNS)))

    numeric_plan = plan.with_overrides(features="numeric", table_features="numeric")
    return numeric_plan, _map_flows(federation, encode_flows)


def _map_flows(federation: FederatedDataset, transform: _Transform) -> FederatedDataset:
    sites = {name: transform(flows) for name, flows in federation.sites.items()}
    return replace(federation, sites=sites, test=transform(federation.test))


VIEWS = {"no-addresses": remove_addresses, "autoencoder": encode_with_autoencoder}
