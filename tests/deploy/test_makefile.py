"""Dry runs of `make`, with shell scripts that print a version in place of Python interpreters."""

import shutil
import subprocess

import pytest

from support.monitoring import ROOT, require_tool

VERSION = (ROOT / ".python-version").read_text().strip()
MATCHING, MISMATCHING = f"echo Python {VERSION}.2", "echo Python 3.99.0"
UNSELECTED_SHIM = "echo pyenv: command not found >&2; exit 127"


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for tool in (require_tool("make", "make"), "cat", "grep"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run_make(scripts, *arguments):
        for name, script in ({"bin/python3": MISMATCHING} | scripts).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
        command, env = ["make", "--dry-run", "demo", *arguments], {"PATH": str(tmp_path / "bin")}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run_make


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ({f"bin/python{VERSION}": MATCHING}, f"python{VERSION}"),
        ({"bin/python3": MATCHING}, "python3"),
        (
            {"bin/uv": "echo 'my pythons/python'", "my pythons/python": MATCHING},
            "my pythons/python",
        ),
        (
            {
                f"bin/python{VERSION}": UNSELECTED_SHIM,
                "bin/pyenv": "echo versions/$PYENV_VERSION/python",
                f"versions/{VERSION}/python": MATCHING,
            },
            f"versions/{VERSION}/python",
        ),
    ],
)
def test_matching_python_is_found(make, scripts, expected):
    assert make(scripts).stdout.startswith(f"'{expected}' -m venv")


def test_missing_python_fails_with_install_command(make):
    result = make({f"bin/python{VERSION}": UNSELECTED_SHIM})
    assert (result.returncode, result.stdout) == (2, "")
    assert f"uv python install {VERSION}" in result.stderr


def test_python_variable_selects_interpreter(make):
    assert make({"elsewhere": MATCHING}, "PYTHON=./elsewhere").returncode == 0


@pytest.mark.parametrize(
    ("python", "is_stale"), [(MATCHING, False), (MISMATCHING, True), ("exit 127", True)]
)
def test_venv_of_other_python_is_recreated(make, python, is_stale):
    commands = make(
        {"bin/python3": MATCHING, ".venv/bin/python": python, ".venv/installed": ""}
    ).stdout
    assert ("venv --clear" in commands, "pip install" in commands) == (is_stale, is_stale)


def test_only_cpu_torch_uses_other_index(make):
    scripts = {"bin/python3": MATCHING}
    assert "--index-url" not in make(scripts).stdout
    assert "/whl/cpu torch" in make(scripts, "TORCH=cpu").stdout.splitlines()[1]


def test_unknown_torch_variant_is_rejected(make):
    assert "TORCH=cpu" in make({"bin/python3": MATCHING}, "TORCH=gpu").stderr
