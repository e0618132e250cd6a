import random

from support.faults import run_with_faults


def test_compression_residual_survives_client_and_server_crashes(tmp_path):
    faults, options = ["kill site", "kill server", "kill site"], ("--set", "compression=top-k")
    assert run_with_faults(tmp_path, faults, "fedavgm", random.Random(1), *options) > 5
