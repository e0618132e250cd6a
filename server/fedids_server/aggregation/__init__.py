"""The aggregation of site replies, in the clear or through masked sums."""
