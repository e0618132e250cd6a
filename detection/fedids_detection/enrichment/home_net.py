"""Which end of a flow is the site's own: by `--home-net`, the log's marks or the traffic."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl
from polars import col

from fedids_detection.enrichment.columns import FAKE_IP_PREFIXES
from fedids_flows.networks import PRIVATE_NETWORKS, Network, NetworkSet, get_subnet

log = logging.getLogger(__name__)
MAX_PREFIXES, MAX_COUNTERPARTS = 50_000, 32
MAX_NOTES = 20
# The assumption at most sites, by whether the log marks its local addresses.
DEFAULT_NOTES = {
    True: "The site's devices are taken to be those that the log marks local.",
    False: "The site's devices are taken to be private addresses.",
}
_ENDS = ("id.orig_h", "address")


@dataclass
class InferredNetworks:
    """What the traffic has shown of public addresses."""

    networks: dict[str, None] = field(default_factory=dict)  # the site's own
    counterparts: dict[str, list[str]] = field(default_factory=dict)  # of each /16 or /48
    certain_versions: set[int] = field(default_factory=set)  # IP versions with a known device


def put_lru[K, V](cache: dict[K, V], key: K, value: V, max_size: int) -> None:
    """Set `key` in `cache`. Beyond `max_size` entries, drop the older half."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > max_size:
        for old_key in list(cache)[: max_size // 2]:
            del cache[old_key]


class HomeNetClassifier:
    def __init__(self, declared: Sequence[Network], inferred: InferredNetworks) -> None:
        self._inferred = inferred
        self._declared = NetworkSet(declared) if declared else None
        # In an IP version in which --home-net has a public network, nothing is inferred.
        self._declared_versions = {
            network.version
            for network in declared
            if not any(network[0] in private for private in PRIVATE_NETWORKS)
        }
        self._private_outsiders: dict[str, None] = {}
        self.logged_notes: set[str] = set()

    def classify_flows(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Add `own` (a device began the flow), `inside` (its peer is local) and `outbound`."""
        declared_source, declared_peer = (self._is_declared(flows[end]) for end in _ENDS)
        # Zeek marks a fake-IP proxy's range local, although it stands for Internet hosts.
        fake_source, fake_peer = (
            pl.any_horizontal(map(col(end).str.starts_with, FAKE_IP_PREFIXES)) for end in _ENDS
        )
        source = declared_source | col("local_orig").fill_null(False)
        peer = declared_peer | (col("local_resp").fill_null(False) & (fake_source | ~fake_peer))
        is_outsider = declared_peer | (peer & col("local_orig").eq_missing(False))
        flows = flows.with_columns(
            own=source | (col("private_source") & ~is_outsider),
            inside=peer | col("private_peer"),
            is_declared=declared_source,
        )
        self._explain_assumptions(flows)
        if (is_public := ~flows["own"] & ~flows["inside"]).any():
            pairs = flows[_ENDS].filter(is_public).unique(maintain_order=True)
            sides = pl.DataFrame(self._infer_sides(pairs.rows()), ["own", "inside"], orient="row")
            sides = flows[_ENDS].join(pairs.hstack(sides), _ENDS, "left", maintain_order="left")
            flows = flows.with_columns(
                flows[n] | sides[n].fill_null(False) for n in ("own", "inside")
            )
        return flows.with_columns(outbound=col("own") & ~col("inside"))

    def filter_own_names(self, names: pl.DataFrame, device_addresses: pl.Series) -> pl.DataFrame:
        """Return the name records of the site's devices, since they do not show their side."""
        source = col("id.orig_h")
        is_private = col("private_source") & ~source.is_in(list(self._private_outsiders))
        is_device = source.is_in(device_addresses.implode())
        return names.filter(self._is_declared(names["id.orig_h"]) | is_device | is_private)

    def _is_declared(self, addresses: pl.Series) -> pl.Expr:
        return pl.lit(self._declared.contains(addresses) if self._declared else False)

    def _explain_assumptions(self, flows: pl.DataFrame) -> None:
        flags = "own", "inside", "is_declared", "local_orig", "ipv6"
        code = sum(col(n).fill_null(False).cast(pl.UInt8) * 2**bit for bit, n in enumerate(flags))
        examples = flows[*flags, "id.orig_h"][flows.with_columns(code=code)["code"].arg_unique()]
        for own, inside, is_declared, is_marked, ipv6, address in examples.iter_rows():
            if own and not inside:
                self._inferred.certain_versions.add(6 if ipv6 else 4)
            if own and not self._declared:
                self._log_once(DEFAULT_NOTES[bool(is_marked)])
            elif own and not is_declared:
                reason = "the log marks it local" if is_marked else "it is private"
                self._log_once(
                    f"{address} is outside --home-net, but counts as a device: {reason}.", reason
                )
        for address in flows["id.orig_h"].filter(flows["private_source"] & ~flows["own"]).unique():
            put_lru(self._private_outsiders, address, None, MAX_PREFIXES)
            self._log_once(
                f"{address} is private, but --home-net or the log puts it outside the site, so its "
                "calls to the site raise no alert.",
                "outside",
            )

    def _infer_sides(self, pairs: list[tuple[str, str]]) -> list[tuple[bool, bool]]:
        """Return for each of `pairs` of public addresses whether each end is the site's.

        Every flow that a sensor sees has one end at its site. The site's prefix therefore has many
        counterparts, whereas an outsider's prefix has only the site's few.
        """
        counterparts, networks = self._inferred.counterparts, self._inferred.networks
        prefixes = [(get_subnet(a, wide=True), get_subnet(b, wide=True)) for a, b in pairs]
        for ends in dict.fromkeys(prefixes):
            for prefix, other in (ends, ends[::-1]) if ends[0] != ends[1] else ():
                known = counterparts.get(prefix, [])
                is_complete = other in known or len(known) >= MAX_COUNTERPARTS
                known = known if is_complete else [*known, other]
                put_lru(counterparts, prefix, known, MAX_PREFIXES)
        degrees = [[len(counterparts.get(prefix, ())) for prefix in ends] for ends in prefixes]
        for (source, _), (source_degree, peer_degree) in zip(pairs, degrees, strict=True):
            network = get_subnet(source)
            is_inferable = _get_version(source) not in self._declared_versions
            if source_degree > max(peer_degree, 1) and network not in networks and is_inferable:
                put_lru(networks, network, None, MAX_PREFIXES)
                self._log_once(
                    f"By its traffic, {network} is the site's own; if not, give --home-net."
                )
        return [self._choose_sides(*pair, *both) for pair, both in zip(pairs, degrees, strict=True)]

    def _choose_sides(
        self, source: str, peer: str, source_degree: int, peer_degree: int
    ) -> tuple[bool, bool]:
        networks, version = self._inferred.networks, _get_version(source)
        source_network, peer_network = get_subnet(source), get_subnet(peer)
        if version not in self._declared_versions:
            if source_network in networks or peer_network in networks:
                return source_network in networks, peer_network in networks
            if peer_degree > max(source_degree, 1):
                return False, False
            is_tie = max(source_degree, peer_degree) <= 1
            if is_tie and version not in self._inferred.certain_versions:
                self._log_once(
                    f"Nothing shows which side is the site's, so callers such as {source} are "
                    "taken for its devices; if they are not, give --home-net.",
                    "callers",
                )
                return True, source_network == peer_network
        self._log_once(
            f"Flows such as {source}'s to {peer} raise no alert, since neither end is known to be "
            "the site's own; if one is, add it to --home-net.",
            f"neither {version}",
        )
        return False, False

    def _log_once(self, message: str, kind: str = "") -> None:
        notes = self.logged_notes
        if (kind or message) not in notes and (kind or len(notes) < MAX_NOTES):
            notes.add(kind or message)
            log.warning("%s", message)


def _get_version(address: str) -> int:
    return 6 if ":" in address else 4
