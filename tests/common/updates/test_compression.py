import numpy as np
import pytest

from fedids_base.errors import FedidsError
from fedids_common.planning.presets import make_plan
from fedids_common.updates.compression import compress_delta, create_template, decompress_parameters
from fedids_common.updates.update import RoundContext, Update
from fedids_common.wire.tensors import TensorSchema, compress_tensors, serialize_groups


def make_context(size, **settings):
    return RoundContext(make_plan(**settings), 1, np.ones(size, np.float32))


def send_delta(delta, context, residual=0):
    """Return `delta` as the server decodes it, and the site's new residual."""
    result = compress_delta(context.parameters + np.float32(delta), context, residual)
    compress_tensors(messages := serialize_groups(result.groups))
    vectors = TensorSchema(create_template(len(delta))).parse_vectors(messages)
    return decompress_parameters(vectors, context) - context.parameters, result.residual


def test_delta_is_quantized_to_127_levels():
    delta, residual = send_delta([1.27, -0.504, 0.004, 0.016], make_context(4, compression="8-bit"))
    assert delta == pytest.approx([1.27, -0.5, 0, 0.02], abs=1e-6)
    assert residual == pytest.approx([0, -0.004, 0.004, -0.004], abs=1e-6)


def test_top_k_sends_accumulated_residual_later():
    context = make_context(4, compression="top-k", top_share=0.25)
    first, residual = send_delta([0.5, -0.3, 0.1, 0], context)
    second, residual = send_delta([0.5, -0.3, 0.1, 0], context, residual)
    assert first == pytest.approx([0.5, 0, 0, 0], abs=1e-6)
    assert second == pytest.approx([0, -0.6, 0, 0], abs=1e-6)
    assert residual == pytest.approx([0.5, 0, 0.2, 0], abs=1e-6)


@pytest.mark.parametrize("mode", ["8-bit", "top-k"])
@pytest.mark.parametrize("scale", [0, 1e-6, 0.05, 100])
def test_compressed_delta_stays_within_norm_bound(mode, scale):
    context, residual = make_context(500, compression=mode), 0
    for seed in range(20):
        delta = scale * np.random.default_rng(seed).standard_cauchy(500)
        delta, residual = send_delta(delta, context, residual)
        assert context.is_within_bounds(Update(context.parameters + delta, 5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compression": "8-bit", "secure": True}, "compression=8-bit has no effect"),
        ({"compression": "top-k", "strategy": "median"}, "use compression=8-bit"),
        ({"compression": "zip"}, "'8-bit' or 'top-k'"),
    ],
)
def test_unsupported_compression_is_rejected(settings, message):
    with pytest.raises(FedidsError, match=message):
        make_plan(**settings)
