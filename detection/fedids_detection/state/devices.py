"""The tables `devices` and `address_leases`, and the attribution of records to devices."""

import logging
import math

import polars as pl
from polars import col

from fedids_detection.enrichment.columns import map_distinct
from fedids_detection.state.calendar import Day
from fedids_detection.state.checkpoint import Checkpoint
from fedids_detection.state.identity import IdentityResolver
from fedids_detection.state.table import DAY_COUNT, Table, is_among
from fedids_detection.store import SensorStore
from fedids_detection.times import LEARNING_DAYS, format_minute

log = logging.getLogger(__name__)
MAX_DEVICES = 50_000
_MAX_LOGGED_DEVICES = 20  # new devices of one batch
_SOURCE = col("id.orig_h").alias("address")


class DeviceInventory:
    def __init__(self, store: SensorStore, checkpoint: Checkpoint) -> None:
        # Forged sources are seen on the fewest days, and are the newest. `name` is the user's.
        priority = pl.struct(DAY_COUNT, -col("id")).rank()
        self.devices = Table(store, "devices", MAX_DEVICES, priority, skipped_columns=["name"])
        self.leases = Table(store, "address_leases")
        self.new_device_count, self.logs_new_devices = 0, True
        self._checkpoint = checkpoint

    def update_leases(
        self, flows: pl.DataFrame, names: pl.DataFrame, dhcp: pl.DataFrame, day: Day
    ) -> None:
        """Create the devices and leases that these records of one `day` reveal."""
        is_routed = is_among("orig_l2_addr", self._checkpoint.routers)
        parts = [flows.select(_SOURCE, "end", mac=pl.when(~is_routed).then("orig_l2_addr"))]
        parts += [names.select(_SOURCE, "end")] if names.height else []
        parts += [dhcp.select(_SOURCE, "end", "mac", host_name="name", is_dhcp=True)]
        sightings = pl.concat(parts, how="diagonal").with_columns(col("is_dhcp").fill_null(False))
        if (changes := self._find_changes(sightings)).is_empty():
            return
        devices, leases = self.devices.frame, self.leases.frame
        is_involved = is_among("address", changes["address"]) | is_among("mac", changes["mac"])
        devices = devices.filter(
            is_among("id", leases.filter(is_involved)["device"])
            | is_among("host_name", changes["host_name"])
        )
        leases = leases.filter(is_among("device", devices["id"])).sort("start")
        resolver = IdentityResolver(
            devices.drop("key").to_dicts(), leases.drop("key").to_dicts(), self._checkpoint
        )
        for change in changes.iter_rows():
            resolver.observe(*change)

        leases = pl.DataFrame(resolver.leases, self.leases.schema)
        self.leases.upsert(leases.unique(["address", "start"], keep="last"))
        devices = pl.DataFrame(list(resolver.devices.values()), self.devices.schema)
        has_site_baseline = day.earlier.bit_count() >= LEARNING_DAYS
        self.devices.upsert(
            devices.with_columns(
                col("is_new").fill_null(has_site_baseline),
                vendor=map_distinct(devices["mac"], _lookup_vendor),
            )
        )
        is_kept = ~is_among("id", resolver.discarded_ids)
        self.devices.frame = self.devices.frame.filter(is_kept)
        if has_site_baseline:
            self._report_new_devices(devices.filter(col("is_new").is_null(), is_kept))

    def attach_devices(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the `device` that held each row's source address, and the start of its `lease`."""
        leases = self.leases.frame.filter(is_among("address", rows["id.orig_h"].unique()))
        leases = leases.select(col("address").alias("id.orig_h"), "device", lease="start")
        if leases["id.orig_h"].is_unique().all():
            holders = rows[["id.orig_h"]].join(leases, "id.orig_h", "left", maintain_order="left")
        else:  # a row that precedes every lease belongs to the first
            is_first = col("id.orig_h").is_first_distinct()
            leases = leases.sort("lease").with_columns(
                end=pl.when(is_first).then(-math.inf).otherwise("lease")
            )
            holders = rows["id.orig_h", "end"].join_asof(
                leases.sort("end"), on="end", by="id.orig_h", check_sortedness=False
            )
        return rows.hstack(holders["device", "lease"])

    def record_activity(self, rows: pl.DataFrame, day: Day) -> None:
        """Mark the devices and leases of `rows` as seen on `day`."""
        is_answered = col("outbound") & col("answered") if "answered" in rows else pl.lit(False)
        activity = rows.select(
            _SOURCE,
            id="device",
            start="lease",
            last_seen="end",
            first_answer=pl.when(is_answered).then("end"),
            days=pl.lit(day.bit, pl.Int64),
        )
        self.leases.merge(activity)
        self.devices.merge(activity.drop("address"))
        self.devices.frame = self.devices.frame.with_columns(is_learning=DAY_COUNT <= LEARNING_DAYS)

    def expire(self, day_mask: int, kept_ids: set[int]) -> None:
        """Expire `day_mask` and apply the size limit, sparing the devices `kept_ids`."""
        self.devices.expire(day_mask, is_among("id", kept_ids))
        self.devices.limit(is_among("id", kept_ids))
        is_latest = col("start") == pl.max("start").over("device")
        self.leases.expire(day_mask, is_latest)
        self.leases.frame = self.leases.frame.filter(is_among("device", self.devices.frame["id"]))

    def _find_changes(self, sightings: pl.DataFrame) -> pl.DataFrame:
        """Return the sightings that may change a lease, as arguments of `observe`."""
        current = self.leases.frame.sort("start").unique("address", keep="last")
        known = self.devices.frame.select("host_name", device="id", primary="address")
        current = current.join(known, "device").select("address", pl.all().name.prefix("old_"))
        is_ipv6 = col("address").str.contains(":", literal=True)
        is_settled = col("old_device").is_not_null() & (
            col("mac").is_null()
            | (col("old_is_dhcp") & ~col("is_dhcp"))
            | (
                col("mac").eq_missing(col("old_mac"))
                & (is_ipv6 | (col("address") == col("old_primary")))
                & (col("old_is_dhcp") | ~col("is_dhcp"))
                & (col("host_name").is_null() | col("host_name").eq_missing(col("old_host_name")))
            )
        )
        distinct = sightings.drop("end").unique().join(current, "address", "left")
        if (unsettled := distinct.filter(~is_settled)).is_empty():
            return unsettled
        # One change can unsettle the later sightings of its address and of its MAC.
        is_involved = is_among("address", unsettled["address"]) | is_among("mac", unsettled["mac"])
        sightings = sightings.filter(is_involved).sort("end", ~col("is_dhcp"), maintain_order=True)
        sightings = sightings.filter(col("mac").is_not_null() | col("address").is_first_distinct())
        previous_time = col("end").shift().over("address").fill_null(col("old_last_seen"))
        return (
            sightings.join(current, "address", "left", maintain_order="left")
            .with_columns(idle_seconds=col("end") - previous_time)
            .filter(
                col("is_dhcp")
                | col("mac").ne_missing(col("mac").shift().over("address"))
                | col("address").ne_missing(col("address").shift().over("mac"))
            )
            .select("address", "end", "mac", "host_name", "is_dhcp", "idle_seconds")
        )

    def _report_new_devices(self, devices: pl.DataFrame) -> None:
        self.new_device_count += devices.height
        rows = devices["first_seen", "address", "mac", "host_name"].head(_MAX_LOGGED_DEVICES)
        for time, *labels in rows.iter_rows() if self.logs_new_devices else ():
            log.info("New device at %s: %s.", format_minute(time), ", ".join(filter(None, labels)))


def _lookup_vendor(mac: str) -> str | None:
    from pymanuf import lookup  # the import parses its whole list

    return None if (vendor := lookup(mac)) == "unknown" else str(vendor).split("\t")[-1].strip()
