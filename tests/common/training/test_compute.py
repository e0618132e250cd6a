import pytest

from fedids_common.training.compute import ComputeConfig
from fedids_common.training.trainer import Trainer
from support.training_tasks import ADAM, LAYERNORM


@pytest.mark.parametrize(
    ("engine", "compiler", "planned_steps", "expected"),
    [
        ("auto", "sh", 6250, False),
        ("auto", "sh", 500_000, True),
        ("plain", "sh", 500_000, False),
        ("auto", "no-such-compiler", 1e9, False),
    ],
)
def test_step_is_compiled_only_if_it_saves_time(
    monkeypatch, engine, compiler, planned_steps, expected
):
    monkeypatch.setenv("CXX", compiler)
    trainer = Trainer(LAYERNORM, ADAM)
    assert ComputeConfig(engine=engine).should_compile(trainer, planned_steps) == expected
