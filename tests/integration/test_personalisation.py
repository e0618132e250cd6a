"""Per-site results, local parameters, Ditto, fine-tuning and initial models, through the API."""

import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedids
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows

ROOT = Path(__file__).parents[2]
RNG = np.random.default_rng(0)


def make_table(row_count, *, is_inverted=False):
    y = RNG.integers(2, size=row_count)
    return RNG.normal(size=(row_count, 3)) + 4 * (y ^ is_inverted)[:, None], y


# No shared model fits all three sites, because the last one labels its rows the other way round.
SITES, TESTS = (
    {name: make_table(row_count, is_inverted=name == "west") for name in ("north", "south", "west")}
    for row_count in (150, 60)
)
OPTIONS = {"preset": "fedavg", "features": "numeric", "rounds": 4, "engine": "plain"}
train = partial(fedids.train, **OPTIONS)


@pytest.fixture(scope="module")
def shared():
    return train(SITES, test=TESTS)


@pytest.fixture(scope="module")
def fedper():
    return train(SITES, test=TESTS, local_parameters=["output.*"])


def get_tensors(detector):
    return detector.model.groups["parameters"] | detector.model.groups["buffers"]


def list_different_tensors(first, second):
    tensors = get_tensors(second)
    return {name for name, a in get_tensors(first).items() if not np.array_equal(a, tensors[name])}


def test_manual_example_runs(tmp_path, monkeypatch):
    manual = (ROOT / "docs/personalisation.md").read_text()
    code = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    assert len(code.splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    write_flows(generate_flows(2000, 42), Path("iot23.csv"))
    exec(code, names := {})
    assert names["detector"].metrics["worst_site"]["balanced_accuracy"] > 0.8
    assert fedids.load_model("worst.fedids").model.header.provenance["site"] == names["worst"]


def test_each_site_is_scored_on_its_own_table(shared):
    for name, table in TESTS.items():
        expected = shared.evaluate(table)["confusion_matrix"]
        assert shared.metrics["per_site"][name]["confusion_matrix"] == expected
    worst = shared.metrics["worst_site"]
    assert (worst["name"], shared.metrics["rows"], shared.site_detectors) == ("west", 180, {})
    assert worst["accuracy"] < 0.2


def test_list_of_test_tables_follows_site_order(shared):
    assert train(SITES, test=[*TESTS.values()]).metrics["per_site"] == shared.metrics["per_site"]


@pytest.mark.parametrize(
    ("test", "evaluated_on", "row_count"),
    [
        (None, "test", 90),
        (TESTS["west"], "held_back", 45),
        ({"north": TESTS["north"]}, "held_back", 60 + 2 * 15),
    ],
)
def test_site_without_test_table_is_scored_on_its_own_rows(test, evaluated_on, row_count):
    metrics = train(SITES, test=test).metrics
    assert (metrics["worst_site"]["name"], metrics["worst_site"]["evaluated_on"]) == (
        "west",
        evaluated_on,
    )
    assert sum(site["rows"] for site in metrics["per_site"].values()) == row_count


@pytest.mark.parametrize(
    "options",
    [
        {"local_parameters": ["output.*"]},
        {"strategy": "ditto"},
        {"preset": "default", "local_parameters": "output.*"},
    ],
    ids=["fedper", "ditto", "guarded"],
)
def test_personalisation_fits_site_that_differs(options):
    detector = train(SITES, test=TESTS, **options)
    metrics = detector.metrics
    assert min(metrics["worst_site"]["accuracy"], metrics["accuracy"]) > 0.9
    expected = detector.site_detectors["west"].evaluate(TESTS["west"])["confusion_matrix"]
    assert metrics["per_site"]["west"]["confusion_matrix"] == expected
    assert metrics["held_back"]["accuracy"] > 0.9


def test_fedbn_keeps_parameters_and_statistics_of_batchnorm():
    detector = train(SITES, test=TESTS, network="mlp", local_parameters=["*norm*"], rounds=1)
    different = list_different_tensors(detector, detector.site_detectors["north"])
    assert different == {name for name in get_tensors(detector) if name.startswith("norms.")}
    assert "norms.0.running_var" in different


@pytest.mark.parametrize("options", [{}, {"compression": "8-bit"}, {"strategy": "scaffold"}])
def test_server_never_receives_local_values(shared, options):
    detector = train(
        SITES, initial_model=shared, local_parameters=["output.*"], rounds=2, **options
    )
    different = list_different_tensors(detector, shared)
    assert different == {name for name in get_tensors(shared) if not name.startswith("output.")}


def test_ditto_trains_global_model_of_fedavg(shared):
    assert not list_different_tensors(train(SITES, test=TESTS, strategy="ditto"), shared)


def test_secure_run_personalises_without_site_results():
    metrics = train(SITES, test=TESTS, local_parameters=["output.*"], secure=True).metrics
    assert (metrics["per_site"], metrics["worst_site"]) == ({}, None)
    assert metrics["accuracy"] > 0.9


def test_private_run_scores_a_site_only_on_its_test_table():
    flows, options = generate_flows(900, 0), {"epsilon": 10, "clients": 2, "rounds": 1}
    assert fedids.train(flows, **options).metrics["per_site"] == {}
    detector = fedids.train(flows, test={"site-02": flows[:50]}, **options)
    matrices = {name: s["confusion_matrix"] for name, s in detector.metrics["per_site"].items()}
    assert matrices == {"site-02": detector.evaluate(flows[:50])["confusion_matrix"]}


@pytest.mark.parametrize(
    ("test", "expected"), [(TESTS, pytest.approx(0, abs=0.2)), (TESTS["north"], None)]
)
def test_study_scores_a_site_only_on_its_own_rows(tmp_path, test, expected):
    grid = {"epochs": [5]}
    results = fedids.study(SITES, grid, test=test, out=tmp_path, seeds=[1], jobs=1, **OPTIONS)
    assert results.frame["worst_site"].to_list() == [expected]


def test_site_detectors_are_pickled(fedper):
    copy = pickle.loads(pickle.dumps(fedper))
    assert not list_different_tensors(copy.site_detectors["west"], fedper.site_detectors["west"])


def test_shared_model_warns_of_untrained_layers(fedper, caplog):
    pickle.loads(pickle.dumps(fedper)).predict(TESTS["west"][0])
    assert "lacks the sites' output.*" in caplog.text


def test_fine_tuning_adapts_a_copy(shared):
    tuned = shared.fine_tune(SITES["west"])
    assert shared.evaluate(TESTS["west"])["accuracy"] < 0.2
    assert tuned.evaluate(TESTS["west"])["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["v1/default", "v1/amino", "v2/four-class", "v2/residual"])
def test_released_model_is_continued_with_its_features_and_classes(name):
    path, flows = ROOT / f"tests/stored/{name}.fedids", generate_flows(300, 5)
    options = {"clients": 2, "rounds": 1, "epochs": 1, "learning_rate": 1e-9, "engine": "plain"}
    old = fedids.load_model(path)
    subset = flows.filter(pl.col("family").fill_null("ddos").str.contains("ddos"))
    new = fedids.train(subset, initial_model=path, **options)
    assert new.classes == old.classes
    assert np.array_equal(
        new.model.pipeline.transform(subset), old.model.pipeline.transform(subset)
    )
    for key, array in old.model.groups["parameters"].items():
        assert new.model.groups["parameters"][key] == pytest.approx(array, abs=1e-5)
    assert str(path) not in str(new.metrics)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [8]}, r"trained with hidden=\(64, 32\), got \(8,\)"),
        ({"data": (SITES["west"][0][:, :2], SITES["west"][1])}, r"data lacks \(x002\)"),
        ({"data": generate_flows(200, 0)}, "initial_model needs columns"),
        ({"initial_model": 3}, "must be a path or a Detector, got 3"),
        ({"local_parameters": ["head.*"]}, r"'head.\*' matches no.*linears.0.weight.*output.bias"),
        ({"local_parameters": ["output.*"], "strategy": "ditto"}, "leave out local_parameters"),
        ({"test": {"east": TESTS["west"]}}, "test has a table for east.*north, south, west"),
        ({"test": [TESTS["west"]]}, "test has 1 tables for 3 sites"),
    ],
)
def test_mismatch_is_refused(shared, options, message):
    with pytest.raises(fedids.FedidsError, match=message):
        train(**{"data": SITES, "initial_model": shared} | options)


def test_class_that_initial_model_lacks_is_refused():
    x, y = SITES["north"]
    detector = train((x, 2 * y), rounds=1)
    for call in (partial(train, initial_model=detector), detector.fine_tune):
        with pytest.raises(fedids.FedidsError, match="class-1"):
            call((x, y))


def test_ditto_is_refused_with_differential_privacy():
    with pytest.raises(fedids.FedidsError, match="second model that ditto trains"):
        fedids.train(None, strategy="ditto", epsilon=1)


def test_study_selects_by_the_sites_own_models(shared, tmp_path):
    grid = {"local_parameters": [[], ["output.*"]]}
    options = OPTIONS | {"initial_model": shared, "seeds": [1], "jobs": 1, "out": tmp_path}
    results = fedids.study(SITES, grid, test=TESTS, **options)
    assert results.best == {"local_parameters": ["output.*"]}
    worst_shared, worst_personalised = results.frame["worst_site"]
    assert worst_shared < 0.2 < 0.9 < worst_personalised
