"""The user-facing error type, and helpers for its messages."""

from collections.abc import Mapping


class FedidsError(Exception):
    """An error that the user can correct, shown without a traceback.

    `cause` states the problem. A `remedy` that names command-line options is passed separately,
    so that a caller with other options can show `cause` alone.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause.removesuffix('.')}; {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy


def escape_control_characters(text: str) -> str:
    """Escape the unprintable characters of `text`, which could otherwise control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def get_choice[T](kind: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, or raise an error that lists the valid names of this `kind`."""
    if name not in choices:
        raise FedidsError(f"There is no {kind} called {name!r}; choose from {', '.join(choices)}.")
    return choices[name]
