"""Feature extraction and the fitted transformations that turn flows into a network's input."""

from fedids_common.features.pipeline import Pipeline, get_table_features, parse_features

__all__ = ["Pipeline", "get_table_features", "parse_features"]
