"""Secure aggregation (Bonawitz et al. 2017; Bell et al. 2020): the primitives of both sides."""
