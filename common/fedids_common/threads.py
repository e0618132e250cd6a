"""Limits on the thread pools of polars, OpenMP and OpenBLAS."""


def make_thread_limit_environment(thread_count: int) -> dict[str, str]:
    """Return environment variables that must be set before the libraries are imported."""
    names = "POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    return dict.fromkeys(names, str(thread_count))
