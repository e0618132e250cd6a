"""`fedids train --transport dask` with each worker in its own network namespace."""

from functools import partial

import numpy as np

import fedids
from fedids_common.model.file import Model
from support.cluster import Cluster
from support.stack import enter_namespace
from support.studies import write_log


def test_remote_worker_is_killed_without_changing_weights(stack, hosts, tmp_path):
    near, far = (prefix[-1] for prefix in hosts)
    cluster = Cluster(stack, "10.77.0.1", near)
    cluster.start_worker("10.77.0.1", near)
    remote_worker = cluster.start_worker("10.77.0.2", far)
    options = {"clients": 4, "rounds": 20, "strategy": "scaffold", "engine": "plain"}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments += ["--transport=dask", f"--scheduler={cluster.address}", f"--out={tmp_path / 'out'}"]
    path, prepare = write_log(tmp_path), partial(enter_namespace, near)
    train = stack.run("train", path, "--set=epochs=1", *arguments, prepare=prepare)
    train.wait_for_output("Round 2/")
    remote_worker.kill()
    assert train.wait() == 0
    assert "Lost the Dask worker tcp://10.77.0.2" in train.output
    expected = fedids.train(path, epochs=1, **options).model
    np.testing.assert_equal(Model.load(tmp_path / "out/model.fedids").groups, expected.groups)
