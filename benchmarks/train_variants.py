"""The time of in-process `fedids.train` under other settings, relative to the default's.

python benchmarks/train_variants.py [DATA]

DATA needs 12,500 flows for 1,000 sites. The default is 20,000 synthetic flows.
"""

import resource
import sys

from commands import time_python

PLUGIN = """from torch import nn
def build_network(input_width, class_count):
    layers = nn.Linear(input_width, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(32, class_count))"""
NO_INSTALLED_STEPS = """from fedids_common.training import step_cache
step_cache.INSTALL_DIRECTORY /= 'missing'"""
VARIANTS = {  # the code to run first, and the options of `train`
    "default": ("", ""),
    "another seed": ("", "seed=1"),
    "no installed steps": (NO_INSTALLED_STEPS, ""),
    "plug-in network": (PLUGIN, "network=build_network"),
    "1,000 sites, 4 rounds": ("", "clients=1000, rounds=4"),
}


def time_variant(data, setup, options):
    """Return the elapsed seconds and the CPU seconds of one run in a new process."""
    code = f"import fedids\n{setup}\nfedids.train({data!r}, device='cpu', {options})"
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, _ = time_python(".", "-c", code)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    data, reference = sys.argv[1] if sys.argv[1:] else None, None
    for name, variant in VARIANTS.items():
        seconds, cpu_seconds = time_variant(data, *variant)
        reference = reference or (seconds, cpu_seconds)
        line = f"{name:22} {seconds:5.1f} s, {seconds / reference[0]:.1f}x"
        print(f"{line}; CPU {cpu_seconds:5.1f} s, {cpu_seconds / reference[1]:.1f}x", flush=True)
