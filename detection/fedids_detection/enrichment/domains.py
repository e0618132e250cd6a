"""Classification of DNS names: who owns a name, and what kind of look-up it is."""

import re
from functools import cache, lru_cache
from typing import Any

NAMED_GROUP = "named"  # the peer group of the domains that are not on shared hosting
# Anyone can rent a name under these, though the public suffix list omits some of their services.
_RENTED_SUFFIXES = (
    *(".amazonaws.com", ".aliyuncs.com", ".azure.com", ".windows.net", ".googleusercontent.com"),
)
# Blocklist and reputation services, whose queries embed an address, a domain or a hash.
_LIST_DOMAINS = {
    *("spamhaus.org", "spamhaus.net", "surbl.org", "uribl.com", "spamcop.net", "dnswl.org"),
    *("barracudacentral.org", "sorbs.net", "abusix.zone", "mailspike.net", "rspamd.com"),
    *("msbl.org", "senderscore.com", "cymru.com", "sophosxl.net", "mcafee.com", "e5.sk"),
}
_REVERSED_IPV6 = re.compile(r"([0-9a-f]\.){32}")
_EMBEDDED_ADDRESS = re.compile(r"(^|\D)(\d{1,3}[-.]){3}\d{1,3}(\D|$)")
_CACHE_SIZE = 2**16


@cache
def _load_suffix_list() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()


@lru_cache(maxsize=_CACHE_SIZE)
def get_domain(name: str) -> str | None:
    """Return the suffix of `name` that one party owns, so that a vendor's hosts are one peer."""
    if f".{name}".endswith(_RENTED_SUFFIXES):
        return name
    return _load_suffix_list().privatesuffix(name) or None


@lru_cache(maxsize=_CACHE_SIZE)
def get_peer_domain(name: str) -> str | None:
    """Return the domain of `name`, or None if that only spells an address."""
    domain = get_domain(name)
    return None if not domain or _EMBEDDED_ADDRESS.search(domain) else domain


def get_peer_group(domain: str) -> str:
    """Return the provider of a `domain` on shared hosting or a CDN, and else NAMED_GROUP."""
    labels = domain.split(".")
    return ".".join(labels[-2:]) if len(labels) > 2 and len(labels[-2]) > 3 else NAMED_GROUP


def is_shared_hosting(name: str) -> bool:
    """Return whether `name` itself, unlike the names under it, stands for many tenants."""
    return f".{name}" in _RENTED_SUFFIXES or not _load_suffix_list().privatesuffix(name)


def is_public_name(name: str) -> bool:
    """Return whether `name` is under a public top-level domain, unlike one under .lan."""
    return _is_public_suffix(name.rpartition(".")[2])


@lru_cache(maxsize=_CACHE_SIZE)
def classify_name(name: str) -> tuple[str | None, bool, bool]:
    """Return its domain, `is_public_name`, and whether it is a reverse or blocklist look-up."""
    domain = get_domain(name)
    is_reversed = name.endswith(".arpa") or bool(_REVERSED_IPV6.match(name))
    return domain, is_public_name(name), is_reversed or domain in _LIST_DOMAINS


@lru_cache(maxsize=_CACHE_SIZE)
def _is_public_suffix(label: str) -> bool:
    return bool(_load_suffix_list().publicsuffix(label, accept_unknown=False))
