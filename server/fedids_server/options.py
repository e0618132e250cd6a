"""The server's settings that are not part of the plan, and so may change during a run."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from fedids_common.plan import Settings
from fedids_common.wire.channels import DEFAULT_PORT, MAX_CONNECTIONS

DEFAULT_CERTIFICATE_LIFETIME = timedelta(days=365)
SiteCount = Annotated[int, Field(ge=1, le=MAX_CONNECTIONS)]


class ServerOptions(Settings):
    listen: str = f"[::]:{DEFAULT_PORT}"
    proxy: str | None = None
    clients: SiteCount | None = None
    quorum: SiteCount | None = None
    settle: Annotated[float, Field(ge=0)] | None = None
    deadline: PositiveFloat = 300
    grace: Annotated[float, Field(ge=0)] = 20
    evaluate_every: PositiveInt | None = None
    retrain_every: PositiveFloat | None = None
    certificate_lifetime: timedelta = DEFAULT_CERTIFICATE_LIFETIME
    metrics: str | None = None
    notify: tuple[str, ...] = Field(default=(), repr=False)
    silent_after: PositiveFloat = 300
    retain: PositiveFloat | None = None
    distribute_known_bad: tuple[Path, ...] = ()
    distribute_allowlist: tuple[Path, ...] = ()
    out: Path | None = None
    overwrite: bool = False
    once: bool = False
    new_run: bool = False
    synthetic: bool = False
    retry_forever: bool = True

    @property
    def list_paths(self) -> dict[str, tuple[Path, ...]]:
        return {"known-bad": self.distribute_known_bad, "allowlist": self.distribute_allowlist}
