"""The CUDA engine, which stacks many sites' tasks into one step, and replays it from graphs.

On these small networks a GPU mostly waits for Python, so a stack costs little more than one site.
The stack's capacity is fixed, which keeps each site's result independent of the other sites in it.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedids_common.tensors import Array, Weights
from fedids_common.training.eager_engine import TRAINING_LOCK, use_one_thread
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.stacked_step import PADDING, fuse_kernels, trace_step
from fedids_common.training.training_task import (
    BATCHES_PER_CHUNK,
    MAX_STACKED_SITES,
    StepInputs,
    StepState,
    TrainingResult,
    TrainingTask,
    make_initial_state,
)

_MAX_STACK_VALUES = 2**28  # 1 GiB of float32
_SITES_PER_THREAD = 16
_BATCHING_DELAY_SECONDS = 0.001  # for other threads to submit their tasks


class _SiteStack:
    """The device memory and the captured steps for one batch size."""

    def __init__(
        self, spec: ModelSpec, optimiser: Optimiser, device: str, batch_size: int, is_fused: bool
    ) -> None:
        architecture = self._architecture = spec.architecture
        self._device, self._batch_size, size = device, batch_size, spec.parameters.size
        row_count = batch_size * BATCHES_PER_CHUNK
        # A step holds about 8 copies of the parameters: the state, its backup and the gradient.
        site_size = 8 * size + row_count * (architecture.input_width + sum(architecture.hidden))
        self.capacity = max(1, min(MAX_STACKED_SITES, _MAX_STACK_VALUES // site_size))

        def allocate_zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(self.capacity, *shape, dtype=dtype, device=device)

        self._shapes = [array.shape for array in make_initial_state(spec.get_initial_weights(), {})]
        self._state = StepState(*(allocate_zeros(math.prod(shape)) for shape in self._shapes))
        self._inputs = StepInputs(*map(allocate_zeros, (1, architecture.class_count, 1, size)))
        x = allocate_zeros(row_count, architecture.input_width)
        masks = allocate_zeros(row_count, architecture.mask_width, dtype=torch.bool)
        self._chunk = x, allocate_zeros(row_count, dtype=torch.int64), masks
        self._host_masks = torch.zeros(masks.shape, dtype=torch.bool, pin_memory=masks.is_cuda)
        batches = zip(*(tensor.split(batch_size, 1) for tensor in self._chunk), strict=True)
        arguments = [(*self._state, *self._inputs, *batch) for batch in batches]
        # Tracing also runs the step, so that CUDA's libraries initialise before any capture.
        graph = trace_step(spec, optimiser, arguments[0])
        step = fuse_kernels(graph, arguments[0]) if is_fused else graph

        def run_steps(step_count: int) -> None:
            for tensors in arguments[:step_count]:
                step(*tensors)

        # The graphs never run concurrently, so they share their memory.
        pool = torch.cuda.graph_pool_handle() if device == "cuda" else None
        self._get_graph = cache(lambda count: _capture_graph(partial(run_steps, count), pool))

    def fit(self, jobs: Sequence[tuple[Weights, TrainingTask]]) -> list[TrainingResult]:
        architecture, count, tasks = self._architecture, len(jobs), [task for _, task in jobs]
        initial_values = [
            make_initial_state(weights, task.optimiser_state)
            + task.make_step_inputs(architecture.class_count, len(weights.parameters))
            for weights, task in jobs
        ]
        for tensor, *arrays in zip((*self._state, *self._inputs), *initial_values, strict=True):
            tensor[:count] = self._to_device(np.stack(arrays).reshape(count, -1))
        # Every site's rows stay on the device throughout the round. Row 0 is the padding row.
        blocks = [np.zeros((1, architecture.input_width)), *(task.x for task in tasks)]
        x = self._to_device(np.concatenate(blocks, dtype=np.float32))
        y = self._to_device(np.concatenate([[PADDING], *(task.y for task in tasks)]))
        offsets, step_counts = np.cumsum(list(map(len, blocks[:-1]))), np.zeros(count, int)
        for indices in self._iter_chunks(tasks, offsets):
            batch_counts = (indices[:, :: self._batch_size] > 0).sum(1)
            step_counts += batch_counts
            device_indices = self._to_device(indices)
            values = x[device_indices], y[device_indices], self._host_masks[:count]
            for tensor, value in zip(self._chunk, values, strict=True):
                tensor[:count] = value
            self._get_graph(int(batch_counts.max()))()
        sites = zip(*(tensor[:count].cpu().numpy().copy() for tensor in self._state), strict=True)
        states = (StepState(*map(np.reshape, site, self._shapes, strict=True)) for site in sites)
        return list(map(TrainingResult.from_state, states, step_counts.tolist(), strict=True))

    def _iter_chunks(self, tasks: Sequence[TrainingTask], offsets: Array) -> Iterator[Array]:
        """Yield the padded row indices of each task's next chunk, and fill `_host_masks`."""
        masks = self._host_masks.numpy()
        indices = np.zeros((len(tasks), masks.shape[1]), int)
        iterators = [task.iter_batch_indices(self._architecture) for task in tasks]

        def fill_chunks(sites: Sequence[int]) -> None:
            for site in sites:
                indices[site] = 0
                if chunk := next(iterators[site], None):
                    rows = site, slice(len(chunk[0]))
                    indices[rows], masks[rows] = chunk[0] + offsets[site], chunk[1]

        # One core draws dropout masks more slowly than the GPU uses them.
        group_size = _SITES_PER_THREAD if masks.size else len(tasks)
        groups = list(batched(range(len(tasks)), group_size, strict=False))
        with ThreadPoolExecutor(len(groups)) as executor:
            while list(executor.map(fill_chunks, groups)) and indices.any():
                yield indices

    def _to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _capture_graph(run_steps: Callable[[], None], pool: Any) -> Callable[[], None]:
    """Return a function that replays `run_steps` as one graph, unless there is no CUDA `pool`."""
    if pool is None:
        return run_steps
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        run_steps()
    return graph.replay


def _get_stack_key(task: TrainingTask) -> tuple[int, bool]:
    return task.batch_size, task.compiled


@dataclass(eq=False)
class _PendingTask:
    weights: Weights
    task: TrainingTask
    future: Future[TrainingResult] = field(default_factory=Future)


class BatchedCudaEngine:
    """An engine that trains together the tasks that threads submit at about the same time."""

    def __init__(self, spec: ModelSpec, optimiser: Optimiser, device: str) -> None:
        self._get_stack = lru_cache(2)(partial(_SiteStack, spec, optimiser, device))
        self._queue: list[_PendingTask] = []
        self._lock = threading.Lock()

    def fit(self, weights: Weights, task: TrainingTask) -> TrainingResult:
        self._queue.append(pending := _PendingTask(weights, task))
        with self._lock:
            if not pending.future.done():
                self._process_queue(_get_stack_key(task))
        return pending.future.result()

    def fit_all(self, jobs: Sequence[tuple[Weights, TrainingTask]]) -> list[TrainingResult]:
        """Train `jobs`, whose tasks must agree in `batch_size` and `compiled`."""
        with TRAINING_LOCK, use_one_thread():
            stack = self._get_stack(*_get_stack_key(jobs[0][1]))
            groups = batched(jobs, stack.capacity, strict=False)
            return [result for group in groups for result in stack.fit(group)]

    def _process_queue(self, key: tuple[int, bool]) -> None:
        length = 0
        while length < (length := len(self._queue)):
            time.sleep(_BATCHING_DELAY_SECONDS)
        selected = [entry for entry in self._queue[:length] if _get_stack_key(entry.task) == key]
        try:
            results = self.fit_all([(entry.weights, entry.task) for entry in selected])
            for entry, result in zip(selected, results, strict=True):
                entry.future.set_result(result)
        except Exception as error:  # each submitting thread raises it
            for entry in selected:
                entry.future.set_exception(error)
        for entry in selected:
            self._queue.remove(entry)
