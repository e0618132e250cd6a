import inspect
import os

import fedids as package


def test_dir_lists_public_names():
    assert dir(package) == sorted(package.__all__)


def test_public_callables_have_inspectable_signatures():
    callables = [getattr(package, name) for name in package.__all__ if name != "FedidsError"]
    callables += [method for _, method in inspect.getmembers(package.Detector, inspect.isfunction)]
    assert all(inspect.signature(function).parameters for function in callables)


def test_help_imports_no_slow_library(fedids):
    profile = fedids("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in profile.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "pandas", "polars", "numpy", "pydantic", "grpc"}
