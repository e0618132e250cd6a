"""One default model serves every log, whichever columns the log lacks."""

import asyncio
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedids
from fedids_base.errors import FedidsError
from fedids_common.features import feature_groups
from fedids_common.features.behaviour import BEHAVIOUR
from fedids_common.model.file import Model
from fedids_common.planning.presets import make_plan
from fedids_common.training.compute import ComputeConfig
from fedids_detection.rules.scores import FlowScorer
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.operations import concat_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import make_sites, run_in_process

ZEEK_ONLY_COLUMNS = "service", "history", "conn_state", "orig_bytes", "resp_bytes"
TRAINING_FLOWS, ZEEK_FLOWS = generate_flows(3000, seed=0), generate_flows(600, seed=1)
NETFLOW_FLOWS = ZEEK_FLOWS.drop(ZEEK_ONLY_COLUMNS)
SHORT_RUN = {"rounds": 6, "smoothing": 0}
V1_MODEL_PATH = Path(__file__).parents[2] / "stored/v1/default.fedids"


@pytest.fixture(scope="module")
def model():
    return fedids.train(TRAINING_FLOWS, clients=2, **SHORT_RUN).model


@pytest.mark.parametrize("flows", [ZEEK_FLOWS, NETFLOW_FLOWS], ids=["zeek", "netflow"])
def test_zeek_model_is_accurate_on_either_format(model, flows):
    assert model.evaluate([flows])["accuracy"] > 0.9


def test_missing_columns_are_reported_once(model, caplog):
    reloaded = Model.from_bytes(model.to_bytes())  # which has reported nothing yet
    reloaded.evaluate([ZEEK_FLOWS])
    assert not caplog.text
    reloaded.evaluate([NETFLOW_FLOWS])
    reloaded.predict_probabilities(NETFLOW_FLOWS)
    assert caplog.text.count("conn_state, service, history, which a log lacks") == 1


def test_table_without_flow_columns_is_rejected(model):
    with pytest.raises(FedidsError, match="need a flow log"):
        model.predict_probabilities(pl.DataFrame({"rate": [1.0], "duration": [2.0]}))


@given(st.sets(st.sampled_from(BEHAVIOUR.required_columns[1:])))
def test_score_is_independent_of_other_flows_columns(model, missing_columns):
    scorer = FlowScorer.from_model(model)
    tables = [ZEEK_FLOWS.head(20), ZEEK_FLOWS.head(20).drop(missing_columns)]
    expected = pl.concat(scorer.score(table)["score", "novelty"] for table in tables)
    actual = scorer.score(concat_flows(tables))["score", "novelty"]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_feature_dropout_equals_missing_columns(model):
    rng, transform = np.random.default_rng(0), model.pipeline.transform
    x = feature_groups.apply_feature_dropout(transform(ZEEK_FLOWS), rng)
    netflow_groups = feature_groups.get_available_groups(NETFLOW_FLOWS)
    matching = (feature_groups.get_active_groups(x) == netflow_groups).all(1)
    assert matching.sum() > 5
    assert np.array_equal(x[matching], transform(NETFLOW_FLOWS)[matching])


def test_missing_columns_do_not_raise_novelty(model):
    scores = FlowScorer.from_model(model).score(NETFLOW_FLOWS.filter(label="benign"))
    assert 0.7 < scores["novelty"].mean() < 1.4


def test_explanations_omit_missing_columns(model):
    scorer = FlowScorer.from_model(model)
    flagged = scorer.score(NETFLOW_FLOWS).filter("flagged").head(30)
    reasons = {reason for flow in flagged.iter_slices(1) for reason in scorer.explain_flow(flow)}
    assert reasons
    assert not [
        reason for reason in reasons for text in ("payload", "(", "known") if text in reason
    ]


@pytest.mark.parametrize("epsilon", [None, 8])
def test_untrained_columns_do_not_affect_scores(epsilon):
    flows = TRAINING_FLOWS.drop(ZEEK_ONLY_COLUMNS)
    detector = fedids.train(flows, clients=2, epsilon=epsilon, rounds=2)
    assert detector.model.pipeline.description.endswith("no payload, state, service, history)")
    assert detector.predict(ZEEK_FLOWS).equals(detector.predict(NETFLOW_FLOWS))


@pytest.mark.parametrize("epsilon", [None, 8])
def test_federation_trains_on_zeek_and_netflow_sites(epsilon):
    shards = {f"zeek-{index}": TRAINING_FLOWS.slice(800 * index, 800) for index in range(3)}
    shards["netflow"] = TRAINING_FLOWS[2400:].drop(ZEEK_ONLY_COLUMNS)
    dataset, plan = FederatedDataset(shards, ZEEK_FLOWS), make_plan(epsilon=epsilon, **SHORT_RUN)
    sites = make_sites(dataset, ComputeConfig())
    output = asyncio.run(run_in_process(plan, dataset, sites, lambda _: None))
    assert output.model.pipeline.description == "behaviour"
    assert output.metrics["set_aside"] == {}
    assert (
        min(output.model.evaluate([flows])["auc"] for flows in (ZEEK_FLOWS, NETFLOW_FLOWS)) > 0.85
    )


def test_v1_model_skips_flows_with_missing_columns(caplog):
    model = Model.load(V1_MODEL_PATH)
    scores = FlowScorer.from_model(model).score(concat_flows([ZEEK_FLOWS, NETFLOW_FLOWS]))["score"]
    assert scores.is_null().to_list() == [False] * 600 + [True] * 600
    assert FlowScorer.from_model(model, NETFLOW_FLOWS).score(NETFLOW_FLOWS)["score"].count() == 0
    assert caplog.text.count("flows are not scored") == 1


def test_v1_model_prediction_names_missing_column():
    with pytest.raises(FedidsError, match="history"):
        fedids.load_model(V1_MODEL_PATH).predict(NETFLOW_FLOWS)
