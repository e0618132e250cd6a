"""A Dask scheduler and its workers as real processes, which end with their `Stack`."""

import asyncio
from functools import partial

from support.stack import enter_namespace, find_free_port


def _serve_node(class_name, namespace, *arguments, host, **options):
    import distributed

    async def run_node():
        # A node serves HTTP even without a dashboard, so that port is bound to `host` too.
        http = {"dashboard": False, "dashboard_address": f"{host}:0"}
        node_class = getattr(distributed, class_name)
        async with node_class(*arguments, host=host, **http, **options) as node:
            print("Node is ready", flush=True)
            await node.finished()

    if namespace:
        enter_namespace(namespace)
    asyncio.run(run_node())
    raise SystemExit


class Cluster:
    def __init__(self, stack, host="127.0.0.1", namespace=None):
        self._stack, port = stack, find_free_port()
        self.address = f"tcp://{host}:{port}"
        self.scheduler = self._start_node("Scheduler", namespace, host=host, port=port)
        self.scheduler.wait_for_output("Node is ready")

    def start_worker(self, host="127.0.0.1", namespace=None):
        options = {"host": host, "nthreads": 1, "local_directory": self._stack.directory}
        worker = self._start_node("Worker", namespace, self.address, **options)
        worker.wait_for_output("Node is ready")
        return worker

    def _start_node(self, class_name, *arguments, **options):
        serve = partial(_serve_node, class_name, *arguments, **options)
        return self._stack.run(class_name, prepare=serve)
