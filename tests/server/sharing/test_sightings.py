"""The masked sums of sightings, with in-process sites."""

import asyncio

import numpy as np
import pytest

from fedids_common.intel import (
    BLOOM_CELL_COUNT,
    PrevalenceFilter,
    build_peer_sketch,
    get_current_day,
)
from fedids_server.dispatch import TaskDispatcher
from fedids_server.sharing.sightings import MAX_GROUP_SIZE, SightingAggregator, partition_sites
from support.masking import VectorSites


class SketchSites(VectorSites):
    def __init__(self, directory, count):
        super().__init__(directory, count)
        self.vectors = {
            name: build_peer_sketch([f"{name}.example"], get_current_day()) for name in self.names
        }
        for name, site in self.sites.items():
            site.secure_aggregation.sources["sight"] = lambda _, name=name: self.vectors[name]

    def add_peer(self, peer, names, times=1):
        for name in names:
            self.vectors[name] += times * build_peer_sketch([peer], get_current_day())

    def aggregate_sightings(self, names=None):
        """Aggregate `names` with a newly started server."""
        sightings = SightingAggregator(self.directory / "sightings", TaskDispatcher(self))
        asyncio.run(sightings.aggregate(names or self.names))
        return PrevalenceFilter(sightings.published.day, sightings.published.bits)


def test_only_peers_of_three_sites_are_published_from_masked_sketches(tmp_path):
    sites = SketchSites(tmp_path, 4)
    sites.add_peer("three.example", sites.names[:3])
    sites.add_peer("two.example", sites.names[:2])
    prevalent = sites.aggregate_sightings()
    assert "three.example" in prevalent
    assert np.unpackbits(np.frombuffer(prevalent.bits, np.uint8)).sum() == 4
    for _, reply in sites.get_messages("mask").values():
        assert (
            np.count_nonzero(np.frombuffer(reply.masked.vector, np.uint8)) > 0.99 * BLOOM_CELL_COUNT
        )


def test_one_of_six_sites_cannot_make_peer_prevalent(tmp_path):
    sites = SketchSites(tmp_path, 6)
    sites.add_peer("vendor.example", sites.names[:4])
    sites.add_peer("controller.example", sites.names[:1], times=3)
    prevalent = sites.aggregate_sightings()
    assert ("vendor.example" in prevalent, "controller.example" in prevalent) == (True, False)


def test_invalid_sum_is_discarded(tmp_path):
    sites = SketchSites(tmp_path, 3)
    sites.vectors[sites.names[0]][:] = 3
    assert not sites.aggregate_sightings()


def test_late_sites_form_new_sum_and_no_site_contributes_twice(tmp_path):
    sites = SketchSites(tmp_path, 7)
    sites.add_peer("vendor.example", sites.names[1:4])
    assert "vendor.example" not in sites.aggregate_sightings(sites.names[:3])
    assert "vendor.example" not in sites.aggregate_sightings(sites.names[:4])
    assert "vendor.example" in sites.aggregate_sightings(sites.names[:6])
    (tmp_path / "sightings").unlink()  # the server repeats the query, to subtract two sums
    assert not sites.aggregate_sightings()
    masked = [name for name, _, reply in sites.messages if reply.masked.vector]
    assert sorted(masked) == sites.names[:6]


@pytest.mark.parametrize("count", [3, 5, 6, 80, 81, 1000])
def test_groups_partition_sites(count):
    groups = partition_sites(names := [f"site-{n}" for n in range(count)])
    assert sorted(name for group in groups for name in group) == sorted(names)
    assert all(3 <= len(group) <= MAX_GROUP_SIZE for group in groups)
    assert (len(groups) > 1) == (count >= 6)
