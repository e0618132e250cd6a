"""Inference without torch: a model file's ONNX graph, and parallel scoring of a long table."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from fedids_common.tensors import Array, Tensors

CHUNK_ROWS = 6000  # so that a chunk's features stay in the CPU cache
_MAX_THREADS = 4  # because part of the work holds the GIL
_MAX_BATCH_ROWS = 2048  # so that the layers' outputs stay in the CPU cache
_MAX_BATCH_VALUES = 2**25  # in the outputs of all the layers


class OnnxGraph:
    """A validated ONNX Runtime session. An invalid graph raises ValueError."""

    def __init__(self, content: bytes, weights: Tensors) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it once, at import
        import onnx
        import onnxruntime

        from fedids_common.model.graph_validation import validate_graph

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        try:
            model = onnx.load_model_from_string(content)
            values_per_row = validate_graph(model, weights)
            self._batch_size = min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // values_per_row)
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
            self._weights = {i.name: weights[i.name] for i in self._session.get_inputs()[1:]}
        except Exception as error:  # the two libraries share no narrower exception class
            raise ValueError(f"invalid graph: {error}") from error

    def compute_logits(self, x: Array, weights: Tensors | None = None) -> Array:
        """Run the graph on the rows of `x`, with `weights` or else the constructor's weights."""
        inputs = {name: weights[name] for name in self._weights} if weights else self._weights
        if not len(x):  # some operators reject an empty batch
            return self.compute_logits(np.zeros((1, x.shape[1]), np.float32), weights)[:0]
        batches = (x[i : i + self._batch_size] for i in range(0, len(x), self._batch_size))
        try:
            outputs = [self._session.run(None, {"features": rows, **inputs})[0] for rows in batches]
            return np.concatenate(outputs)
        except Exception as error:
            raise ValueError(f"invalid graph: {error}") from error


def map_chunks(function: Callable[[pl.DataFrame], Array], flows: pl.DataFrame) -> Array:
    """Concatenate `function` over chunks of `flows`, whose size is the same on every machine."""
    if len(flows) <= CHUNK_ROWS:
        return function(flows)
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as executor:
        return np.concatenate(list(executor.map(function, flows.iter_slices(CHUNK_ROWS))))
