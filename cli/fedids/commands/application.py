"""The two features that typer lacks: option groups, and defaults from a TOML file."""

import tomllib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from inspect import Signature, signature
from pathlib import Path
from typing import Any

from typer import Typer

from fedids_base.errors import FedidsError

CONTEXT_SETTINGS = {"auto_envvar_prefix": "FEDIDS"}  # --some-name reads FEDIDS_SOME_NAME


def create_app(**commands: Callable[..., None]) -> Typer:
    app = Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    for name, function in commands.items():
        app.command(name, context_settings=CONTEXT_SETTINGS)(_expand_option_groups(function))
    return app


def _expand_option_groups(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` so that each field of a dataclass parameter becomes an option."""
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in signature(function).parameters.items():
        members = [parameter]
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            members = list(signature(groups[name]).parameters.values())
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        function(**values)

    vars(run_command)["__signature__"] = Signature(parameters)
    run_command.__doc__ = function.__doc__
    return run_command


def load_default_map(path: str, command: Any) -> dict[str, Any]:
    """Read typer's `default_map` from `path`. A table such as `[train]` applies to one command."""
    try:
        return _collect_defaults(command, tomllib.loads(Path(path).read_text("utf-8-sig")), {})[0]
    except ValueError as error:
        raise FedidsError(f"--config {path} is not valid: {error}.") from error


def _collect_defaults(
    command: Any, table: dict[str, Any], inherited: dict[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Return the defaults in `table` for `command` and its subcommands, and all of their flags."""
    subcommands = getattr(command, "commands", {})
    sections = {key: table[key] for key in subcommands if isinstance(table.get(key), dict)}
    local_values = {"--" + key.replace("_", "-"): table[key] for key in table.keys() - sections}
    values, defaults, flags = inherited | local_values, {}, set()
    for parameter in command.params:
        # A positional argument has a key only if it has an environment variable.
        if parameter.opts[0].startswith("-") or parameter.envvar:
            flags.add(flag := "--" + parameter.opts[0].removeprefix("--"))
            # An option with no variable means something else in another command: no inheritance.
            scope = values if getattr(parameter, "allow_from_autoenv", True) else local_values
            if (value := scope.get(flag)) is not None:
                is_list = parameter.multiple or parameter.nargs == -1
                defaults[parameter.name] = [value] if is_list and type(value) is str else value
    for name, subcommand in subcommands.items():
        defaults[name], child_flags = _collect_defaults(subcommand, sections.get(name, {}), values)
        flags |= child_flags
    if unknown := local_values.keys() - flags:
        raise ValueError(f"there is no option called {min(unknown)[2:]}")
    return defaults, flags
