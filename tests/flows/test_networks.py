import polars as pl
import pytest

from fedids_flows import networks


@pytest.mark.parametrize("network", networks.NON_PUBLIC_NETWORKS, ids=str)
def test_non_public_pattern_agrees_with_networks_at_boundaries(network):
    first, last, address_type = int(network[0]), int(network[-1]), type(network[0])
    integers = {first - 1, first, last, last + 1} - {-1, 2**network.max_prefixlen}
    addresses = pl.Series([str(address_type(integer)) for integer in integers])
    expected = networks.NetworkSet(networks.NON_PUBLIC_NETWORKS).contains(addresses)
    assert addresses.str.contains(networks.NON_PUBLIC_PATTERN).to_list() == expected.to_list()
