"""Matching rows and history against the known-bad list and the federation's controllers."""

import polars as pl
from polars import col

from fedids_detection.intel.feed import IntelFeed
from fedids_detection.rules.engine import RuleEngine
from fedids_detection.state.conversations import ConversationHistory
from fedids_detection.state.table import is_among
from fedids_flows.indicators import IndicatorSet


class IndicatorMatcher:
    def __init__(self, known_bad: IndicatorSet, history: ConversationHistory, engine: RuleEngine):
        self.known_bad, self.intel = known_bad, IntelFeed()
        self._history, self._engine = history, engine

    def annotate(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the `indicator` that each row matches, and whether that is `known_bad`."""
        indicators = listed = self.known_bad.match(rows["address"], rows["name"])
        if self.intel.controllers:
            conversations = self._history.conversations.frame
            scopes = self._engine.get_active_scopes()
            controllers = self.intel.match_controllers(rows, conversations)
            # A device that was found infected by a controller gets no second finding for it.
            is_infected = is_among("device", scopes.filter("is_infected")["device"])
            settled = conversations.filter(is_infected, col("suspect_since").is_not_null())
            repeats = (
                rows.select("device", "peer", indicator=controllers)
                .with_row_index()
                .drop_nulls("indicator")
                .join(settled, ["device", "peer"], "semi")
                .join(scopes, ["device", "indicator"], "anti")
            )
            indicators = listed.fill_null(controllers.scatter(repeats["index"], None))
        return rows.with_columns(indicator=indicators, known_bad=listed.is_not_null())

    def find_past_contacts(self, devices: pl.DataFrame) -> pl.DataFrame:
        """Return an event for each contact that matches an indicator and was not reported."""
        contacts = self._history.contacts.frame.with_columns(
            col("name").replace("", None),
            tracked=col("port").str.contains("^tcp/|^udp/") & (col("port") != "udp/53"),
        )
        scopes, conversation = self._engine.scopes.frame, ["device", "peer", "port"]
        cleaned = scopes.filter(self._engine.has_verdict("cleaned"))
        cleaned = cleaned.group_by(conversation).agg(cleaned_until=pl.max("last_seen"))
        service = col("port").str.split_exact("/", 1).struct
        events = (
            self.annotate(contacts)
            .drop_nulls("indicator")
            .join(scopes, ["device", "indicator"], "anti")
            .join(cleaned, conversation, "left")
            .filter((col("last_seen") > col("cleaned_until")).fill_null(True))
            .join(devices.select(col("address").alias("id.orig_h"), device="id"), "device")
            .sort("last_seen")
            .with_columns(
                col("address").alias("id.resp_h"),
                service[1].cast(pl.Int64).alias("id.resp_p"),
                **dict.fromkeys(("ts", "end"), "last_seen"),
                proto=service[0],
                failed=False,
            )
        )
        return self._engine.add_event_columns(events)
