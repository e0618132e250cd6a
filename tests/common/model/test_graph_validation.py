import pytest
from onnx import TensorProto, helper

from fedids_common.model.inference import OnnxGraph


def make_node(operator, *names, **attributes):
    return helper.make_node(operator, names[:-1], names[-1:], **attributes)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("Gemm", "features", "features", "logits", transB=1)], "not fixed"),
        (
            [make_node("Concat", f"{n}", f"{n}", f"{n + 1}", axis=1) for n in range(30)]
            + [make_node("Identity", "30", "logits")],
            "values per row",
        ),
        ([make_node("Expand", "features", "features", "logits")], "'Expand' is not allowed"),
        (
            [make_node("Constant", "logits", value=helper.make_tensor("t", 1, [1], [0.0]))],
            "embeds data",
        ),
        (
            [make_node("MaxPool", "features", "logits", kernel_shape=[5000])],
            "'kernel_shape' is 5000",
        ),
    ],
)
def test_graph_with_unbounded_memory_is_rejected_despite_declared_shapes(nodes, message):
    features, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 4))
        for name in ("features", "logits")
    )
    nodes = [make_node("Identity", "features", "0"), *nodes]
    graph = helper.make_graph(nodes, "network", [features], [logits])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    with pytest.raises(ValueError, match=message):
        OnnxGraph(model.SerializeToString(), {})
