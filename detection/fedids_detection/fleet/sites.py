"""The health of the sites that forward their cases."""

from pydantic import BaseModel, Json

from fedids_detection.fleet.snapshot import Count
from fedids_detection.store import SensorStore

REPORT_SECONDS = 10
_SILENT_SECONDS = 6 * REPORT_SECONDS


class SiteHealth(BaseModel, frozen=True):
    accepts_verdicts: bool = False
    shares: bool = False
    is_responsive: bool = False  # The sensor's own loop is making progress.
    flow_age: Count | None = None  # Seconds since the latest flow, since clocks may differ.
    flow_count: Count = 0  # This and `skipped_count` start again when the client does.
    skipped_count: Count = 0
    backlog_bytes: Count = 0
    device_count: Count = 0
    learning_count: Count = 0
    model: Count = 0


class SiteRecord(BaseModel, frozen=True):
    name: str
    is_connected: bool
    is_over_quota: bool
    reported: float  # When `health` arrived, by the server's clock.
    health: Json[SiteHealth]

    @property
    def newest_flow(self) -> float | None:
        return None if self.health.flow_age is None else self.reported - self.health.flow_age

    def is_sensor_up(self, now: float) -> bool:
        is_reporting = self.is_connected and now - self.reported < _SILENT_SECONDS
        return is_reporting and self.health.is_responsive


def list_sites(store: SensorStore, name: str | None = None) -> list[SiteRecord]:
    """Return every site that has forwarded since it enrolled, or only the site `name`."""
    sql = "SELECT * FROM sites WHERE name = coalesce(?, name) ORDER BY name"
    return [SiteRecord(**row) for row in store.query(sql, (name,))]


def count_site_cases(store: SensorStore) -> dict[tuple[str, str], int]:
    """Return the number of cases of each site and state."""
    rows = store.query("SELECT site, state, count(*) FROM cases GROUP BY site, state")
    return {(site, state): count for site, state, count in rows}
