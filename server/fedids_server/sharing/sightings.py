"""One day's masked sums of the sites' sketches, and the prevalent peers derived from them.

A site contributes to one sum a day, and late sites form new sums. No two sums of a day share a
site, so none can be subtracted from another.
"""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from fedids_base.files import write_atomically
from fedids_common.intel import (
    BLOOM_CELL_COUNT,
    BLOOM_HASH_COUNT,
    MAX_SKETCH_PEERS,
    MIN_PREVALENT_SITES,
    SIGHTINGS_TTL_DAYS,
    get_current_day,
)
from fedids_common.masking.graph import MIN_SITES
from fedids_common.storage import bundle
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1 import sharing_pb2 as share_pb
from fedids_server.dispatch import TaskDispatcher
from fedids_server.masking.masked_sum import QuorumError, UnmaskingError, compute_masked_sum

log = logging.getLogger(__name__)
FORMAT = bundle.BundleFormat("record of sightings", 1)
MAX_GROUP_SIZE = 40  # sites in one sum: a site's work grows with it, and a cell is a uint8
MAX_CONCURRENT_SUMS = 4  # each holds its sites' vectors in memory


class SightingAggregator:
    def __init__(self, path: Path, dispatcher: TaskDispatcher) -> None:
        self._path, self._dispatcher = path, dispatcher
        self.published = share_pb.Bulletin.Sightings()
        self.site_count = 0  # in the published sightings
        self._reset(0)
        if path.exists():
            stored, groups = FORMAT.unpack(path.read_bytes(), path)
            self._day, self._contributors = stored["day"], set(stored["spent"])
            self._sizes, cells = stored["sizes"], groups["cells"]
            self._site_counts, self._sum_counts = cells["sites"].copy(), cells["sums"].copy()
            self._publish()

    def list_pending(self, names: Iterable[str]) -> set[str]:
        """Return the sites in `names` that have not contributed to a sum today."""
        return set(names) - (self._contributors if self._day == get_current_day() else set())

    async def aggregate(self, names: Iterable[str]) -> None:
        pending, semaphore = self.list_pending(names), asyncio.Semaphore(MAX_CONCURRENT_SUMS)
        if self._day != get_current_day():
            self._reset(get_current_day())
        async with asyncio.TaskGroup() as task_group:
            for group in partition_sites(pending):
                task_group.create_task(self._add_group(group, semaphore))
        if self._sizes:  # otherwise the previous day's sightings stay published
            self._publish()
            stored = {"day": self._day, "spent": sorted(self._contributors), "sizes": self._sizes}
            cells = {"cells": {"sites": self._site_counts, "sums": self._sum_counts}}
            write_atomically(self._path, FORMAT.pack(stored, cells), private=True)

    def _reset(self, day: int) -> None:
        self._day, self._contributors, self._sizes = day, set[str](), list[int]()
        # For each cell, the number of sites and the number of sums that have set it.
        self._site_counts = np.zeros(BLOOM_CELL_COUNT, np.uint16)
        self._sum_counts = np.zeros(BLOOM_CELL_COUNT, np.uint16)

    async def _add_group(self, group: list[str], semaphore: asyncio.Semaphore) -> None:
        tasks = dict.fromkeys(group, pb.Task(sight=pb.Task.Sight(day=self._day)))
        template = np.zeros(BLOOM_CELL_COUNT, np.uint8)
        try:
            async with semaphore:
                result = await compute_masked_sum(self._dispatcher, tasks, template)
        except (QuorumError, UnmaskingError) as error:
            log.warning("A masked sum of sightings failed: %s", error)
            self._contributors.update(group if isinstance(error, UnmaskingError) else ())
            return
        self._contributors.update(result.sites)
        size, total = len(result.sites), result.total
        if total.max() > size or total.sum() > size * MAX_SKETCH_PEERS * BLOOM_HASH_COUNT:
            log.warning("Discarded an invalid sum of sightings from %s.", ", ".join(result.sites))
            return
        self._site_counts += total
        self._sum_counts += total > 0
        self._sizes.append(size)

    def _publish(self) -> None:
        # A masked vector cannot be validated, so a site can inflate a cell, but only in one sum.
        is_in_several_sums = self._sum_counts >= min(2, len(self._sizes))
        # If most cells are set by hash collisions, a peer must exceed that background count.
        is_prevalent = self._site_counts >= MIN_PREVALENT_SITES + int(np.median(self._site_counts))
        bits = np.packbits(is_in_several_sums & is_prevalent).tobytes()
        until = (self._day + 1 + SIGHTINGS_TTL_DAYS) * 86400
        sightings = share_pb.Bulletin.Sightings(day=self._day, bits=bits, until=until)
        if until > time.time():
            self.published, self.site_count = sightings, sum(self._sizes)


def partition_sites(names: Collection[str]) -> list[list[str]]:
    """Split `names` deterministically, into at least two groups if there are enough."""
    count = min(len(names) // MIN_SITES, max(2, math.ceil(len(names) / MAX_GROUP_SIZE)))
    order = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())
    return [order[len(order) * n // count : len(order) * (n + 1) // count] for n in range(count)]
