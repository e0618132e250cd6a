"""The compiled engine, which calls an AOTInductor library of the training step through ctypes.

Unlike torch's runner, it does not import torch, and it releases the GIL during a call.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fedids_common.tensors import Array, Weights
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.training_task import (
    StepInputs,
    StepState,
    TrainingResult,
    TrainingTask,
    make_initial_state,
)

_ALIGNMENT = 64


def _make_array(shape: tuple[int, ...], dtype: DTypeLike = "f4") -> Array:
    """Allocate an array with torch's alignment, on which the rounding in its BLAS depends."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


@cache
def load_libtorch() -> ctypes.PyDLL:
    """Load libtorch as a PyDLL, because the calls to it are too short to release the GIL for."""
    return ctypes.PyDLL(str(distribution("torch").locate_file("torch/lib/libtorch_cpu.so")))


class CompiledEngine:
    def __init__(self, spec: ModelSpec, library_path: Path) -> None:
        load_libtorch()  # first, because the library links against it
        self._spec, self._library = spec, ctypes.CDLL(library_path)
        # Each thread reuses its session, since creating one takes as long as several steps.
        self._local = threading.local()

    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult:
        session: _Session | None = getattr(self._local, "session", None)
        if not session or session.batch_size != task.batch_size:
            session = self._local.session = _Session(self._library, self._spec, task.batch_size)
        with _use_one_thread():
            return session.fit(weights, task)


class _Session:
    """An instance of the compiled step and the arrays that it runs on, for one thread."""

    def __init__(self, library: ctypes.CDLL, spec: ModelSpec, batch_size: int) -> None:
        architecture = self._architecture = spec.architecture
        self.batch_size, self._library, self._model = batch_size, library, c_void_p()
        initial_state = make_initial_state(spec.get_initial_weights(), {})
        self._state = StepState(*(_make_array(array.shape) for array in initial_state))
        input_shapes = (), (architecture.class_count,), (), (spec.parameters.size,)
        self._inputs = StepInputs(*map(_make_array, input_shapes))
        self._batch = (
            _make_array((batch_size, architecture.input_width)),
            _make_array((batch_size,), np.int64),
            _make_array((batch_size, architecture.mask_width)),
        )
        self._steps: dict[int, Callable[[], None]] = {}  # by row count
        create = library.AOTInductorModelContainerCreateWithDevice
        _check_status(create(byref(self._model), c_size_t(1), b"cpu", None))
        self._cleanup = ExitStack()
        self._cleanup.callback(library.AOTInductorModelContainerDelete, self._model)
        weakref.finalize(self, self._cleanup.close).atexit = False

    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult:
        architecture, state, step_count = self._architecture, self._state, 0
        values = make_initial_state(weights, task.optimiser_state)
        inputs = task.make_step_inputs(architecture.class_count, len(state.parameters))
        for array, value in zip(state + self._inputs, values + inputs, strict=True):
            array[...] = value
        x, y, masks = self._batch
        for indices, chunk_masks in task.iter_batch_indices(architecture):
            chunk_x, chunk_y = task.x[indices], task.y[indices]
            for start in range(0, len(indices), self.batch_size):
                size = min(self.batch_size, len(indices) - start)
                if size not in self._steps:
                    batch = (array[:size] for array in self._batch)
                    self._steps[size] = self._bind(*state, *self._inputs, *batch)
                rows = slice(start, start + size)
                x[:size], y[:size], masks[:size] = chunk_x[rows], chunk_y[rows], chunk_masks[rows]
                self._steps[size]()
                step_count += 1
        return TrainingResult.from_state(StepState(*map(np.copy, state)), step_count)

    def _bind(self, *arrays: Array) -> Callable[[], None]:
        """Return a function that runs one step on `arrays`."""
        model, copy_handle = self._model, load_libtorch().aoti_torch_new_tensor_handle
        delete_handle = load_libtorch().aoti_torch_delete_tensor_object
        inputs, output, bindings = (c_void_p * len(arrays))(), c_void_p(), []
        for index, array in enumerate(arrays):
            self._cleanup.callback(delete_handle, tensor := _wrap_array(array))
            bindings.append((tensor, byref(inputs, index * ctypes.sizeof(c_void_p))))
        run = self._library.AOTInductorModelContainerRunSingleThreaded
        arguments = model, inputs, c_size_t(len(arrays)), byref(output), c_size_t(1), None, None

        def run_step() -> None:
            for tensor, slot in bindings:  # each run takes ownership of its input handles
                copy_handle(tensor, slot)
            _check_status(run(*arguments))
            delete_handle(output)

        return run_step


def _wrap_array(array: Array) -> c_void_p:
    """Return a tensor handle that shares the memory of `array`, which must outlive it."""
    torch, tensor, vector = load_libtorch(), c_void_p(), c_int64 * array.ndim
    strides = (math.prod(max(1, n) for n in array.shape[i + 1 :]) for i in range(array.ndim))
    layout = c_int64(array.ndim), vector(*array.shape), vector(*strides), c_int64(0)
    options = torch[f"aoti_torch_dtype_{array.dtype.name}"](), torch.aoti_torch_device_type_cpu(), 0
    data = c_void_p(array.ctypes.data)
    _check_status(torch.aoti_torch_create_tensor_from_blob(data, *layout, *options, byref(tensor)))
    return tensor


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Limit OpenMP and MKL in this thread, so that results are independent of the core count."""
    torch, omp_threads = load_libtorch(), c_int()
    # This also initialises torch's thread count, which would otherwise override the limit later.
    _check_status(torch.torch_get_num_threads(byref(omp_threads)))
    set_mkl_threads = getattr(torch, "MKL_Set_Num_Threads_Local", lambda _: 0)  # on x86 only
    torch.omp_set_num_threads(1)
    mkl_threads = set_mkl_threads(1)
    try:
        yield
    finally:
        set_mkl_threads(mkl_threads)
        torch.omp_set_num_threads(omp_threads)


def _check_status(status: int) -> None:
    if status:
        raise RuntimeError(f"a call to the compiled step failed with status {status}")
