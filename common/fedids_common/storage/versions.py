"""The version check of stored formats, which stops a release from misreading newer files."""

from fedids_base.errors import FedidsError


def check_format_version(
    source: object, version: int, max_version: int, remedy: str = "upgrade to open it"
) -> None:
    if version > max_version:
        raise FedidsError(f"{source} was written by a newer fedids (format {version}); {remedy}.")
