"""The controllers that each site has confirmed, and those that the operator has withdrawn."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.intel import CONTROLLER_TTL_SECONDS, MAX_CONTROLLERS_PER_SITE, is_public_host
from fedids_common.storage import bundle
from fedids_flows.conversion.values import format_cell
from fedids_proto.v1 import sharing_pb2 as share_pb

log = logging.getLogger(__name__)
FORMAT = bundle.BundleFormat("list of controllers", 1)
MAX_PUBLISHED = 20_000
TOLERANCE_SECONDS = 3600  # a smaller change of an expiry time is ignored


class ControllerStore:
    def __init__(self, path: Path, members: Collection[str]) -> None:
        self._path = path
        stored = FORMAT.unpack(path.read_bytes(), path)[0] if path.exists() else {}
        self._claims: dict[str, dict[str, float]] = {  # each peer's expiry time, by site
            site: claims for site, claims in stored.get("claims", {}).items() if site in members
        }
        self._withdrawn: set[str] = set(stored.get("withdrawn", ()))
        self.published = share_pb.Bulletin.Controllers()
        self._publish()

    def set_claims(self, site: str, ttls: Mapping[str, float]) -> None:
        """Replace all controllers of `site`. `ttls` maps each peer to its lifetime in seconds."""
        now, old = time.time(), self._claims.get(site, {})
        new = {
            peer: now + min(ttl, CONTROLLER_TTL_SECONDS)
            for peer, ttl in islice(ttls.items(), MAX_CONTROLLERS_PER_SITE)
            if ttl > 0 and is_public_host(peer)
        }
        if new.keys() == old.keys() and all(abs(new[p] - old[p]) < TOLERANCE_SECONDS for p in new):
            return
        if added := new.keys() - old.keys():
            log.info("%s confirms as controllers: %s.", site, ", ".join(sorted(added)))
        self._claims[site] = new
        self._save()

    def update_withdrawals(self, withdraw: Collection[str], restore: Collection[str]) -> None:
        """Hide the peers in `withdraw` until they are restored, whoever confirms them again."""
        known = self._group_by_peer().keys() | self._withdrawn
        if unknown := {*withdraw, *restore} - known:
            message = f"No site has shared {format_cell(min(unknown))}"
            raise FedidsError(message, "`fedids controllers` lists the shared controllers.")
        if withdraw or restore:
            self._withdrawn = (self._withdrawn | set(withdraw)) - set(restore)
            self._save()

    def list_controllers(self) -> list[dict[str, Any]]:
        """List the controllers with their confirming sites, which only the operator may see."""
        claims: dict[str, dict[str, float]] = {peer: {} for peer in self._withdrawn}
        claims |= self._group_by_peer()
        return [
            {"peer": peer, "sites": sorted(sites), "until": max(sites.values(), default=None)}
            | {"withdrawn": peer in self._withdrawn}
            for peer, sites in sorted(claims.items())
        ]

    def expire(self) -> None:
        if time.time() >= self._next_expiry:
            self._publish()

    def _publish(self) -> None:
        """Replace `published` only if its content changes, since readers compare its identity."""
        claims = self._group_by_peer()
        self._next_expiry = min((min(s.values()) for s in claims.values()), default=math.inf)
        entries = [
            share_pb.Bulletin.Controller(peer=peer, sites=len(sites), until=max(sites.values()))
            for peer, sites in claims.items()
            if peer not in self._withdrawn
        ]
        entries.sort(key=lambda entry: (-entry.sites, -entry.until, entry.peer))
        controllers = share_pb.Bulletin.Controllers(entries=entries[:MAX_PUBLISHED])
        if controllers != self.published:
            self.published = controllers

    def _group_by_peer(self) -> dict[str, dict[str, float]]:
        expiries: dict[str, dict[str, float]] = defaultdict(dict)
        now = time.time()
        for site, claims in self._claims.items():
            for peer, until in claims.items():
                if until > now:
                    expiries[peer][site] = until
        return expiries

    def _save(self) -> None:
        self._publish()
        stored = {"claims": self._claims, "withdrawn": sorted(self._withdrawn)}
        write_atomically(self._path, FORMAT.pack(stored, {}), private=True)
