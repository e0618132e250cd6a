"""Site sampling and FedAvg in a training round."""

import asyncio
from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax
from torch import nn

import fedids
from fedids_common.planning.presets import make_plan
from fedids_common.wire.tensors import deserialize_groups, serialize_groups
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_server.run.rounds import shuffle_sites


class ConstantSite:
    """A real site whose update is replaced by the constant `value`."""

    def __init__(self, site, value, rows):
        self.site, self.name, self.value, self.rows = site, site.name, value, rows
        self.device = site.device

    def handle(self, task):
        reply = self.site.handle(task)
        if task.HasField("train"):
            groups = deserialize_groups(reply.groups)
            filled = {
                g: {n: np.full_like(a, self.value) for n, a in groups[g].items()} for g in groups
            }
            reply.ClearField("groups")
            reply.groups.extend(serialize_groups(filled))
            reply.rows = self.rows
        return reply


def test_round_averages_state_dict_by_row_count():
    plan = make_plan("exp1", rounds=1, epochs=1)
    federation = partition_dataset(
        {"all": generate_flows(300, 0)}, plan, PartitionConfig.from_preset(clients=2)
    )
    first, second = make_sites(federation)
    sites = [ConstantSite(first, 1, 10), ConstantSite(second, 5, 30)]
    model = asyncio.run(run_in_process(plan, federation, sites)).model
    state = model.groups["parameters"] | model.groups["buffers"]
    assert {"norms.0.running_var", "output.weight"} <= state.keys()
    assert all((array == 4).all() for array in state.values())
    assert state["output.weight"].dtype == np.float32
    assert state["norms.0.num_batches_tracked"].dtype == np.int64


def test_fedavg_preset_equals_numpy_reference():
    """With full batches and a linear network, all of FedAvg has a closed form."""
    rng = np.random.default_rng(0)
    labels = [rng.random(size) < share for size, share in ((6000, 0.8), (300, 0.1), (60, 0.5))]
    sites = {str(len(y)): (rng.normal(size=(len(y), 2)) + y[:, None], y * 1) for y in labels}

    def make_network(input_width, class_count):
        network = nn.Linear(input_width, class_count)
        nn.init.zeros_(network.weight), nn.init.zeros_(network.bias)
        return network

    options = {"rounds": 3, "epochs": 2, "batch_size": 8192, "holdout": 0, "features": "numeric"}
    detector = fedids.train(
        sites, test=sites["60"], preset="fedavg", network=make_network, learning_rate=5, **options
    )
    pooled, expected = np.vstack([x for x, _ in sites.values()]), np.zeros((3, 2))
    for _ in range(3):
        local_weights = []
        for x, y in sites.values():
            x, weights = np.c_[(x - pooled.mean(0)) / pooled.std(0), np.ones(len(y))], expected
            for _ in range(2):
                weights = weights - 5 * x.T @ (softmax(x @ weights, 1) - np.eye(2)[y]) / len(y)
            local_weights.append(weights)
        expected = np.average(local_weights, 0, [6000, 300, 60])
    weight, bias = sorted(detector.model.groups["parameters"].values(), key=np.ndim, reverse=True)
    assert np.vstack([weight.T, bias]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("guards", "weight"), [(False, 900), (True, 120)])
def test_weight_is_rows_held_and_a_binding_limit_is_reported(guards, weight, caplog):
    flows = generate_flows(1300, 0)
    sites = {"a": flows[:1000], "b": flows[1000:1100], "c": flows[1100:1200]}
    row_counts = {}

    def record_weight(plan, model, update):
        row_counts[update.rows] = plan.get_update_weight(update.rows)
        return {}

    strategy = fedids.Strategy(summands=record_weight)
    options = {"rounds": 1, "round_rows": 50, "guards": guards, "strategy": strategy}
    metrics = fedids.train(sites, test=flows[1200:], **options).metrics
    assert (row_counts[900], row_counts[90]) == (weight, 90)
    assert metrics["capped_sites"] == ["a"] * guards
    assert ("limited the weight of a" in caplog.text) == guards


@pytest.mark.parametrize(("update_limit", "share"), [(None, 0), (2, 1)])
def test_update_limit_fits_adam_and_clipping_is_reported(update_limit, share, caplog):
    options = {"clients": 2, "rounds": 1, "optimiser": "Adam", "update_limit": update_limit}
    assert fedids.train(generate_flows(600, 0), **options).metrics["clipped_share"] == share
    assert ("clipped 2 of 2 updates" in caplog.text) == bool(share)


def test_collapsed_model_is_reported_without_guards():
    plan = make_plan("exp1", rounds=1, epochs=1)
    config = PartitionConfig.from_preset(clients=1)
    federation = partition_dataset({"all": generate_flows(300, 0)}, plan, config)
    sites = [ConstantSite(site, 0, 10) for site in make_sites(federation)]
    metrics = asyncio.run(run_in_process(plan, federation, sites)).metrics
    assert metrics["auc"] == 0.5
    assert "collapsed" in metrics["failure"]


def sample_sites(names, plan, round_number):
    return shuffle_sites(names, plan, round_number)[: plan.get_sample_size(len(names))]


def test_sampling_is_uniform_and_independent_of_site_order():
    plan, names = make_plan(fraction=0.1), [f"site-{n}" for n in range(20)]
    rounds = [sample_sites(names, plan, number) for number in range(2000)]
    assert all(len(set(sampled)) == 2 for sampled in rounds)
    counts = Counter(name for sampled in rounds for name in sampled)
    assert list(counts.values()) == pytest.approx([200] * 20, abs=50)
    assert sample_sites(names[::-1], plan, 7) == rounds[7]
    assert [
        sample_sites(names, plan.with_overrides(seed=1), number) for number in range(5)
    ] != rounds[:5]


def test_round_rows_and_max_rows_bound_training_work():
    plan = make_plan(rounds=1, epochs=1, round_rows=100, max_rows=500)
    federation = partition_dataset(
        {"all": generate_flows(2000, 0)}, plan, PartitionConfig.from_preset(clients=1)
    )
    (site,) = make_sites(federation)
    asyncio.run(run_in_process(plan, federation, [site]))
    assert site.stats.rows == 450
    assert site.stats.rows_per_second * site.stats.training_seconds == pytest.approx(100)


def train_three_sites(strategy, **options):
    flows = generate_flows(700, 0)
    sites = {"a": flows[:300], "b": flows[300:500], "c": flows[500:600]}
    return fedids.train(sites, test=flows[600:], preset="fedavg", strategy=strategy, **options)


def test_strategy_selects_sites_by_loss():
    seen = []

    def select_highest_loss(plan, model, candidates):
        seen.append(candidates)
        return sorted(candidates.names, key=candidates.losses.get)[-candidates.size :]

    strategy = fedids.Strategy(select=select_highest_loss)
    history = train_three_sites(strategy, rounds=4, fraction=0.3).metrics["history"]
    losses = {record["completed"][0]: record["loss"] for record in history[:3]}
    assert seen[3].losses == pytest.approx(losses)
    assert history[3]["sampled"] == [max(losses, key=losses.get)]
    assert (seen[3].round, seen[3].rows) == (4, {"a": 270, "b": 180, "c": 90})


@pytest.mark.parametrize("selected", [None, [], ["z"], "a", [["a"]]])
def test_invalid_selection_is_rejected(selected):
    with pytest.raises(fedids.FedidsError, match="`select` must return"):
        train_three_sites(fedids.Strategy(select=lambda *_: selected))


def test_secure_aggregation_refuses_selection():
    with pytest.raises(fedids.FedidsError, match=r"selects its sites.*--secure"):
        train_three_sites(fedids.Strategy(select=lambda *_: ["a"]), secure=True)


def test_combine_sees_names_and_row_counts():
    seen = []

    def compute_mean(plan, vectors):
        seen.append(dict(zip(vectors.names, vectors.rows, strict=True)))
        return np.average(vectors, 0, vectors.rows)

    actual, expected = (
        train_three_sites(strategy, rounds=1).model.groups["parameters"]["output.weight"]
        for strategy in (fedids.Strategy(combine=compute_mean), "fedavg")
    )
    assert seen[-1] == {"a": 270, "b": 180, "c": 90}
    assert actual == pytest.approx(expected, abs=1e-6)
