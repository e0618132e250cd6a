"""Mutated logs, captures, messages, models and tasks cause only handled errors, within limits."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FUZZER = Path(__file__).parents[1] / "support/fuzzing.py"


@pytest.mark.parametrize(
    ("target", "case_count"),
    [
        ("logs", 300),
        ("tensors", 5000),
        ("updates", 2000),
        ("models", 400),
        ("tasks", 200),
        ("packets", 50),
    ],
)
def test_fuzzing_causes_only_handled_errors(target, case_count):
    command = [sys.executable, FUZZER, target, str(case_count)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert min(outcomes["accepted"], outcomes["rejected"]) > case_count / 20
