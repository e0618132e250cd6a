"""Conversion of the cells of any format to the flow table's columns, types and labels."""
