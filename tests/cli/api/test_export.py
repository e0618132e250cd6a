import json
from pathlib import Path

import numpy as np
import onnx
import polars as pl
import pytest
import torch
from torch import nn

import fedids
from fedids_common import plugins
from fedids_common.planning.presets import PRESETS
from fedids_flows.datasets.synthetic import generate_flows

FLOWS = generate_flows(400, 1)
QUICK = {"clients": 2, "fraction": 1, "rounds": 1, "epochs": 1}
STORED_MODELS = sorted((Path(__file__).parents[2] / "stored").glob("v*/*.fedids"))


class Recurrent(nn.Module):
    def __init__(self, inputs, classes, *, width=3):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(1, width, 5, stride=5), nn.BatchNorm1d(width)
        self.gru, self.output = nn.GRU(width, 4, batch_first=True), nn.Linear(4, classes)

    def forward(self, x):
        steps = self.norm(self.convolution(x.unsqueeze(1))).transpose(1, 2)
        return self.output(self.gru(steps)[0][:, -1])


def run_onnx(path, x):
    import onnxruntime  # after fedids has disabled its telemetry

    session = onnxruntime.InferenceSession(path)
    (features,) = session.get_inputs()
    return session.run(None, {features.name: x})[0]


def assert_exports_match(detector, data, directory):
    x, expected = detector.transform(data), detector.predict_proba(data)
    detector.export_onnx(path := directory / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert len(onnx.load(path).graph.input) == 1
    np.testing.assert_allclose(run_onnx(path, x), expected, atol=1e-5)
    probabilities = detector.to_torch()(torch.from_numpy(x)).softmax(1).detach()
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.fixture(scope="module")
def plugin_detector():
    return fedids.train(FLOWS, preset="exp1", network=Recurrent, width=2, **QUICK)


@pytest.mark.parametrize("preset", PRESETS)
def test_exports_of_each_preset_match_predictions(preset, tmp_path):
    assert_exports_match(fedids.train(FLOWS, preset=preset, **QUICK), FLOWS, tmp_path)


@pytest.mark.parametrize("path", STORED_MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_exports_of_stored_model_match_predictions(path, tmp_path):
    flows = fedids.load_flows(path.with_name("synthetic.csv"))
    assert_exports_match(fedids.load_model(path), flows, tmp_path)


def test_exports_of_plugin_network_match_predictions(plugin_detector, tmp_path):
    assert_exports_match(plugin_detector, FLOWS, tmp_path)


def test_exports_of_array_model_match_predictions(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(90, 4)), np.arange(90) % 3
    assert_exports_match(fedids.train((x, y), **QUICK), x, tmp_path)


def test_exports_of_autoencoder_match_predictions(tmp_path):
    assert_exports_match(fedids.train(FLOWS, task="anomaly", **QUICK), FLOWS, tmp_path)


@pytest.mark.parametrize("kind", ["personalised", "fine-tuned"])
def test_exports_of_adapted_detector_have_its_own_weights(kind, tmp_path):
    shared = fedids.train(FLOWS, local_parameters=["output.*"], **QUICK)
    adapted = shared.fine_tune(FLOWS) if kind == "fine-tuned" else shared.site_detectors["site-01"]
    assert not np.allclose(adapted.predict_proba(FLOWS), shared.predict_proba(FLOWS), atol=1e-3)
    assert_exports_match(adapted, FLOWS, tmp_path)


def test_model_without_classifier_is_not_exported(tmp_path):
    detector = fedids.train(FLOWS.filter(label="benign"), clean="all", **QUICK)
    with pytest.raises(fedids.FedidsError, match="no classifier"):
        detector.export_onnx(tmp_path / "model.onnx")
    with pytest.raises(fedids.FedidsError, match="no classifier"):
        detector.to_torch()


def test_row_without_features_gives_nan(tmp_path):
    detector = fedids.load_model(STORED_MODELS[0].with_name("amino.fedids"))
    flows = FLOWS[:2].with_columns(pl.Series("id.resp_h", ["2001:db8::1", "192.0.2.1"]))
    detector.export_onnx(path := tmp_path / "model.onnx")
    assert np.isnan(run_onnx(path, detector.transform(flows))).all(1).tolist() == [True, False]


def test_onnx_file_names_classes(plugin_detector, tmp_path):
    plugin_detector.export_onnx(path := tmp_path / "model.onnx")
    (entry,) = onnx.load(path).metadata_props
    assert (entry.key, json.loads(entry.value)) == ("classes", ["benign", "malicious"])


def test_export_refuses_existing_file(plugin_detector, tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(fedids.FedidsError, match="exists already"):
        plugin_detector.export_onnx(path)
    assert path.read_text() == "earlier"


def test_torch_module_is_trainable_copy(plugin_detector):
    before, module = plugin_detector.model.to_bytes(), plugin_detector.to_torch().train()
    module(torch.from_numpy(plugin_detector.transform(FLOWS))).sum().backward()
    module.output.bias.data -= module.output.bias.grad
    assert not torch.equal(module.output.bias, plugin_detector.to_torch().output.bias)
    assert plugin_detector.model.to_bytes() == before


def test_torch_module_of_unregistered_plugin_needs_its_code(plugin_detector, monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    with pytest.raises(fedids.FedidsError, match=r"Recurrent.*pass it again as network="):
        plugin_detector.to_torch()
    with pytest.raises(fedids.FedidsError, match="does not fit"):
        plugin_detector.to_torch(network=nn.Linear)
    assert isinstance(plugin_detector.to_torch(network=Recurrent), Recurrent)
