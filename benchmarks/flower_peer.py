"""The benchmark workload on Flower. `against_peers.py` runs this script in Flower's environment.

    flower_peer.py grpc|simulation WORKLOAD ARRAYS.npz
    flower_peer.py idle CLIENTS ROUNDS
    flower_peer.py secagg CLIENTS ROUNDS SHARES THRESHOLD

WORKLOAD is a preset of the paper, or an example of `research_examples.py`.
`grpc` is Flower's plain server, with no TLS and one process per client: its fastest deployment.
`idle` is that server with clients that return the weights unchanged.
`secagg` has those clients under SecAgg+, in a simulation, since that server cannot run it.
"""

import json
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from plain_torch import (
    EPOCHS,
    FEDERATIONS,
    build_layernorm_mlp,
    build_network,
    build_optimiser,
    compute_accuracy,
    fit_model,
)

RAY_CONFIG = {
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
    "init_args": {"include_dashboard": False},
}


def get_weights(model):
    return [tensor.numpy() for tensor in model.state_dict().values()]


def set_weights(model, arrays):
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))


class PaperWorkload:
    """A preset of the paper. A workload has a model, its local training and its final scores."""

    def __init__(self, name, data):
        self.name, self.data, self.model = name, data, build_network(name)
        self.client_count, self.sample_size, self.round_count = FEDERATIONS[name]

    def train(self, x, y, round_number):
        fit_model(self.model, build_optimiser(self.name, self.model), x, y, EPOCHS)

    def compute_scores(self):
        return {"accuracy": compute_accuracy(self.model, self.data["x"], self.data["y"])}


class AutoencoderWorkload:
    """An autoencoder whose threshold is a quantile of the pooled benign validation errors."""

    def __init__(self, name, data):
        self.data, self.plan = data, json.loads(data["settings"].item())
        self.client_count = self.sample_size = self.plan["clients"]
        self.round_count, width = self.plan["rounds"], data["x"].shape[1]
        self.model = build_layernorm_mlp(width, *self.plan["hidden"], width)

    def train(self, x, y, round_number):
        decay = self.plan["decay"] * (round_number - 1) / self.round_count
        optimiser = torch.optim.Adam(
            self.model.parameters(), self.plan["learning_rate"] * (1 - decay)
        )
        rows = x[np.random.default_rng().permutation(len(x))[: self.plan["round_rows"]]]
        fit_model(self.model, optimiser, rows, rows, self.plan["epochs"], torch.nn.MSELoss())

    def compute_errors(self, suffix):
        """Return the errors on the benign rows and on the attacks of the arrays named `suffix`."""
        x, y = torch.as_tensor(self.data[f"x{suffix}"]), self.data[f"y{suffix}"]
        with torch.no_grad():
            errors = (self.model.eval()(x) - x).square().mean(1).numpy()
        return errors[y == 0], errors[y > 0]

    def compute_scores(self):
        validation = [self.compute_errors(f"_validation{i}")[0] for i in range(self.client_count)]
        threshold = np.quantile(np.concatenate(validation), 1 - self.plan["alert_fpr"])
        benign, attacks = self.compute_errors("")
        auc = (np.sign(attacks[:, None] - benign).mean() + 1) / 2
        recall, fpr = (float(np.mean(errors > threshold)) for errors in (attacks, benign))
        return {"auc": float(auc), "recall": recall, "fpr": fpr}


class FedPerWorkload:
    """FedPer with a focal loss. `model` is the shared body, and each client's head is a file."""

    def __init__(self, name, data):
        self.data, self.plan = data, json.loads(data["settings"].item())
        self.client_count = self.sample_size = self.plan["clients"]
        self.round_count, self.prior = self.plan["rounds"], np.array(self.plan["prior"])
        torch.manual_seed(42)  # so that all heads start alike
        widths = data["x"].shape[1], *self.plan["hidden"], len(self.prior)
        self.network = build_layernorm_mlp(*widths)
        self.model, self.head = self.network[:-1], self.network[-1]

    def get_head_path(self, index):
        return f"{self.data.zip.filename}.head{index}"

    def train(self, x, y, round_number):
        plan, path = self.plan, self.get_head_path(self.client_index)
        if round_number > 1:
            self.head.load_state_dict(torch.load(path))
        rows = np.random.default_rng().permutation(len(x))[: plan["round_rows"]]
        counts = np.bincount(y[rows], minlength=len(self.prior)) + 20 * self.prior
        shift = torch.tensor(np.log(counts / counts.sum() / self.prior), dtype=torch.float32)

        def compute_focal_loss(logits, labels):
            entropies = torch.nn.functional.cross_entropy(logits + shift, labels, reduction="none")
            return ((1 - (-entropies).exp()) ** 2 * entropies).mean()

        rate = plan["learning_rate"] * (1 - plan["decay"] * (round_number - 1) / self.round_count)
        optimiser = torch.optim.SGD(self.network.parameters(), rate, plan["momentum"])
        fit_model(self.network, optimiser, x[rows], y[rows], plan["epochs"], compute_focal_loss)
        torch.save(self.head.state_dict(), path)

    def compute_scores(self):
        """Score each client's test rows with its own head."""
        accuracies, row_counts = [], []
        for index in range(self.client_count):
            self.head.load_state_dict(torch.load(self.get_head_path(index)))
            x, y = self.data[f"x_test{index}"], self.data[f"y_test{index}"]
            accuracies.append(compute_accuracy(self.network, x, y))
            row_counts.append(len(y))
        return {"accuracy": float(np.average(accuracies, weights=row_counts))}


WORKLOADS = dict.fromkeys(FEDERATIONS, PaperWorkload)
WORKLOADS |= {"autoencoder": AutoencoderWorkload, "fedper": FedPerWorkload}


def load_workload(name, path):
    return WORKLOADS[name](name, np.load(path))


class TrainingClient(NumPyClient):
    def __init__(self, name, path, index):
        self.workload = load_workload(name, path)
        self.workload.client_index = index
        self.x, self.y = self.workload.data[f"x{index}"], self.workload.data[f"y{index}"]

    def fit(self, parameters, config):
        set_weights(self.workload.model, parameters)
        self.workload.train(self.x, self.y, config["round"])
        return get_weights(self.workload.model), len(self.y), {}


class IdleClient(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 100, {}


def connect_client(address, client):
    host, port = address.split(":")
    while socket.socket().connect_ex((host, int(port))):
        time.sleep(0.1)
    start_client(server_address=address, client=client.to_client(), insecure=True)


def build_strategy(model, client_count, sample_size, round_count, end_times):
    """Build FedAvg that loads the final weights into `model`, and appends to `end_times`."""

    def record_round(round_number, arrays, _):
        end_times.append(time.perf_counter())
        if round_number == round_count:
            set_weights(model, arrays)

    return FedAvg(
        fraction_fit=sample_size / client_count,
        min_fit_clients=sample_size,
        min_available_clients=client_count,
        fraction_evaluate=0,
        evaluate_fn=record_round,
        on_fit_config_fn=lambda round_number: {"round": round_number},
        initial_parameters=ndarrays_to_parameters(get_weights(model)),
    )


def run_server(model, client_count, sample_size, round_count, start_clients):
    """Load the final weights into `model`, and return the end time of each round."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    strategy = build_strategy(model, client_count, sample_size, round_count, end_times := [])
    processes = start_clients(address)
    try:
        start_server(server_address=address, config=ServerConfig(round_count), strategy=strategy)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return end_times


def spawn_mode(*arguments):
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)])


def benchmark_grpc(name, path):
    workload = load_workload(name, path)
    client_count, round_count = workload.client_count, workload.round_count

    def start_clients(address):
        return [spawn_mode("client", address, name, path, index) for index in range(client_count)]

    counts = client_count, workload.sample_size, round_count
    end_times = run_server(workload.model, *counts, start_clients)
    # Round 1 includes the start-up of the clients, so extrapolate from the other rounds.
    rounds_alone = (end_times[-1] - end_times[1]) * round_count / (round_count - 1)
    return workload.compute_scores() | {"rounds_alone": rounds_alone}


def benchmark_idle(client_count, round_count):
    def start_clients(address):
        return [spawn_mode("idle_clients", address, client_count)]

    count = int(client_count)
    end_times = run_server(build_network("exp1"), count, count, int(round_count) + 2, start_clients)
    return {"seconds_per_round": float(np.median(np.diff(end_times[2:])))}


def run_idle_clients(address, client_count):
    for _ in range(int(client_count)):
        threading.Thread(target=connect_client, args=(address, IdleClient())).start()
    threading.Event().wait()


def run_client(address, *arguments):
    connect_client(address, TrainingClient(*arguments))


def benchmark_simulation(name, path):
    from flwr.client import ClientApp
    from flwr.server import ServerApp, ServerAppComponents
    from flwr.simulation import run_simulation

    workload = load_workload(name, path)
    client_count, round_count = workload.client_count, workload.round_count
    strategy = build_strategy(workload.model, client_count, workload.sample_size, round_count, [])
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(round_count))
    run_simulation(
        ServerApp(server_fn=lambda _: components),
        ClientApp(
            lambda context: TrainingClient(
                name, path, context.node_config["partition-id"]
            ).to_client()
        ),
        client_count,
        backend_config=RAY_CONFIG,
    )
    return workload.compute_scores()


def benchmark_secagg(*numbers):
    from flwr.client import ClientApp
    from flwr.client.mod import secaggplus_mod
    from flwr.server import LegacyContext, ServerApp
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.simulation import run_simulation

    client_count, round_count, shares, threshold = map(int, numbers)
    end_times, update_counts, app = [], [], ServerApp()
    strategy = FedAvg(
        min_fit_clients=client_count,
        min_available_clients=client_count,
        fraction_evaluate=0,
        evaluate_fn=lambda *_: end_times.append(time.perf_counter()),
        fit_metrics_aggregation_fn=lambda results: update_counts.append(len(results)) or {},
        initial_parameters=ndarrays_to_parameters(get_weights(build_network("exp1"))),
    )

    @app.main()
    def run_workflow(grid, context):
        legacy = LegacyContext(context, config=ServerConfig(round_count + 1), strategy=strategy)
        DefaultWorkflow(SecAggPlusWorkflow(shares, threshold))(grid, legacy)

    client_app = ClientApp(lambda context: IdleClient().to_client(), mods=[secaggplus_mod])
    run_simulation(app, client_app, client_count, backend_config=RAY_CONFIG)
    assert update_counts == [client_count] * (round_count + 1), update_counts
    return {"seconds_per_round": float(np.median(np.diff(end_times[1:])))}  # round 1 starts Ray


if __name__ == "__main__":
    torch.manual_seed(42)
    modes = {
        "grpc": benchmark_grpc,
        "idle": benchmark_idle,
        "simulation": benchmark_simulation,
        "secagg": benchmark_secagg,
        "client": run_client,
        "idle_clients": run_idle_clients,
    }
    if result := modes[sys.argv[1]](*sys.argv[2:]):
        print(json.dumps(result))
