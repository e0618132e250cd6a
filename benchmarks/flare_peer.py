"""The benchmark workload on NVIDIA FLARE's simulator, run by `against_peers.py`.

    flare_peer.py PRESET ARRAYS.npz

Every site has a persistent worker, and the two configurable polling intervals are reduced from 0.5
and 2 s to 10 ms. FLARE sends no telemetry, and its simulator listens only on loopback.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from plain_torch import (
    EPOCHS,
    FEDERATIONS,
    build_network,
    build_optimiser,
    compute_accuracy,
    fit_model,
)


def run_client(preset, path):
    import nvflare.client as flare

    flare.init()
    index, data = int(flare.get_site_name().removeprefix("site-")) - 1, np.load(path)
    model, x, y = build_network(preset), data[f"x{index}"], data[f"y{index}"]
    while flare.is_running():
        model.load_state_dict(flare.receive().params)
        fit_model(model, build_optimiser(preset, model), x, y, EPOCHS)
        flare.send(
            flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": len(y)})
        )


def run_simulation(preset, path):
    from nvflare import FedJob
    from nvflare.app_common.workflows.fedavg import FedAvg
    from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
    from nvflare.job_config.script_runner import ScriptRunner

    client_count, sample_size, round_count = FEDERATIONS[preset]
    model, data, job = build_network(preset), np.load(path), FedJob(preset)
    with tempfile.TemporaryDirectory() as directory:
        torch.save(model.state_dict(), initial_path := f"{directory}/first.pt")
        job.to_server(PTFileModelPersistor(source_ckpt_file_full_name=initial_path), id="persistor")
        job.to_server(
            FedAvg(num_clients=sample_size, num_rounds=round_count, task_check_period=0.01)
        )
        job.to_server({"server": {"task_request_interval": 0.01}})
        job.to_clients(ScriptRunner(script=__file__, script_args=f"site {preset} {path}"))
        job.simulator_run(f"{directory}/run", n_clients=client_count, threads=client_count)
        model.load_state_dict(
            torch.load(next(Path(directory).rglob("FL_global_model.pt")))["model"]
        )
    print(json.dumps({"accuracy": compute_accuracy(model, data["x"], data["y"])}))


if __name__ == "__main__":
    torch.manual_seed(42)
    (run_client if sys.argv[1] == "site" else run_simulation)(*sys.argv[-2:])
