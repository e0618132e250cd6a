import re

import pytest
import typer

from fedids.commands.application import load_default_map
from fedids.main import app
from fedids_base.errors import FedidsError
from fedids_common.features.pipeline import ENCODINGS, EXTRACTORS

ROOT_COMMAND = typer.main.get_command(app)
OPTIONS_WITHOUT_VARIABLE = {
    "accounts": ("--add", "--revoke"),
    "blocklist": ("--format", "--expires"),
    "cases": ("--site",),
    "console": ("--listen",),
    "devices": ("--name", "--merge-into", "--forget"),
    "suppressions": ("--remove",),
    "verdict": ("--share", "--share-host", "--withdraw", "--finding", "--revision"),
}


def iter_contexts(command=ROOT_COMMAND, parent=None):
    context = typer.Context(command, parent, command.name, **command.context_settings)
    yield context
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_contexts(subcommand, context)


def load_config(directory, text):
    (directory / "options.toml").write_text(text)
    return load_default_map(directory / "options.toml", ROOT_COMMAND)


def test_every_option_reads_its_environment_variable(monkeypatch):
    options = [
        (context, parameter)
        for context in iter_contexts()
        for parameter in context.command.params
        if parameter.opts[0].startswith("--")
    ]
    assert len(options) > 100
    for context, option in options:
        flag = option.opts[0]
        monkeypatch.setenv("FEDIDS" + flag[1:].upper().replace("-", "_"), flag)
        # FEDIDS_VERSION is a common name for an image's tag.
        is_exempt = flag in ("--version", *OPTIONS_WITHOUT_VARIABLE.get(context.info_name, ()))
        assert option.resolve_envvar_value(context) == (None if is_exempt else flag)


def test_features_help_lists_every_source_and_encoding():
    options = {option.name: option for option in ROOT_COMMAND.commands["train"].params}
    assert {*EXTRACTORS, *ENCODINGS} <= set(re.findall(r"[a-z-]+", options["features"].help))


def test_console_and_verdict_do_not_inherit_top_level_listen_and_share(tmp_path):
    defaults = load_config(tmp_path, 'listen = "0.0.0.0:50051"\nshare = true')
    assert defaults["server"] == {"listen": "0.0.0.0:50051"}
    assert defaults["client"] == {"share": True}
    assert defaults["console"] == defaults["verdict"] == {}


def test_console_section_sets_listen(tmp_path):
    assert load_config(tmp_path, '[console]\nlisten = "9000"')["console"] == {"listen": "9000"}


def test_top_level_keys_apply_to_all_commands_unless_section_overrides(tmp_path):
    text = 'split-seed = 1\njson = true\nset = "epochs=2"\n[data.split]\nsplit_seed = 0'
    defaults = load_config(tmp_path, text)
    assert defaults["train"] == {"split_seed": 1, "set": ["epochs=2"]}
    assert defaults["data"]["split"] == {"split_seed": 0}
    assert defaults["status"] == defaults["data"]["inspect"] == {"as_json": True}


@pytest.mark.parametrize("text", ["round = 1", "[status]\nrounds = 1", "[trian]\nrounds = 1"])
def test_unknown_config_key_is_reported(tmp_path, text):
    with pytest.raises(FedidsError, match=r"no option called (round|trian)"):
        load_config(tmp_path, text)


def test_config_sets_train_argument_but_not_revoke_argument(tmp_path):
    defaults = load_config(tmp_path, 'data = "conn.log"\nname = "north"')
    assert defaults["train"] == {"data": ["conn.log"]}
    assert defaults["revoke"] == {}
