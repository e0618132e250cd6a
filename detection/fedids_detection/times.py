"""The sensor's time constants and time formats. All days are UTC days."""

from datetime import UTC, datetime

MINUTE, HOUR, DAY = 60, 3600, 86400
RETENTION_DAYS = 30
LEARNING_DAYS = 2  # earlier days on which a device must be seen before a peer counts as new
BASELINE_DAYS = 3  # earlier days on which a conversation must be seen to be in the baseline
MAX_LATENESS = 15 * MINUTE  # by which records may be out of order


def format_timestamp(ts: float) -> str:
    """Format the Unix time `ts` as Suricata does."""
    return datetime.fromtimestamp(ts, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def format_minute(ts: float) -> str:
    return datetime.fromtimestamp(ts, UTC).strftime("%Y-%m-%d %H:%M")


def format_duration(seconds: float) -> str:
    units = (DAY, "days"), (HOUR, "hours"), (MINUTE, "minutes")
    size, name = next((unit for unit in units if seconds >= 2 * unit[0]), (1, "seconds"))
    return f"{seconds / size:.0f} {name}" if seconds >= 2 else "a moment"
