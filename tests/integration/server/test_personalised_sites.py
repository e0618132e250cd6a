"""Personalised runs with real clients, which store and detect with their own models."""

import json

import numpy as np

import fedids
from fedids_flows.datasets.synthetic import generate_flows
from support.sites import read_weights, wait_for_idle

NAMES = ["north", "south"]


def test_each_site_installs_its_own_model_once(stack, tmp_path):
    stack.start_server("--clients", 2, "--rounds", 4, "--set", "local_parameters=output.*")
    clients = {name: stack.start_client(name) for name in NAMES}
    wait_for_idle(stack, 1)
    stack.wait_for_status(lambda status: all(site["model"] for site in status["sites"].values()))
    north, *others = (read_weights(tmp_path / name) for name in (*NAMES, "server"))
    for other in others:
        different = {key[1] for key in north if north[key] != other[key]}
        assert different == {"output.weight", "output.bias"}
    metrics = json.loads((tmp_path / "server/models/1.json").read_text())
    assert (sorted(metrics["per_site"]), metrics["worst_site"]["accuracy"] > 0.9) == (NAMES, True)

    clients["south"].kill()
    clients["south"].start()
    late = stack.start_client("late", *stack.issue_token_arguments())
    late.wait_for_output("Rejected model 1")
    stack.wait_for_status(lambda status: status["sites"]["south"]["connected"])
    assert clients["south"].output.count("Saved model 1") == 1
    assert not (tmp_path / "late/model.fedids").exists()


def test_grpc_gives_site_models_of_in_process_run():
    flows, options = generate_flows(600, 0), {"clients": 2, "rounds": 2, "strategy": "ditto"}
    first, second = (
        fedids.train(flows, transport=transport, **options) for transport in ("inprocess", "grpc")
    )
    assert first.metrics["per_site"] == second.metrics["per_site"]
    for name in ("site-01", "site-02"):
        own, same, shared = (
            detector.predict(flows)["score"]
            for detector in (first.site_detectors[name], second.site_detectors[name], first)
        )
        assert np.array_equal(own, same)
        assert not np.array_equal(own, shared)
