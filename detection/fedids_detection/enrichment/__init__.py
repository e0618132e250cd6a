"""Columns that are derived from a record before it is compared with any history."""
