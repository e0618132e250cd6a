"""Ingestion: logs, exports and packets become one typed flow table.

`discovery` finds the files, `formats` splits their content into cells, and `conversion` matches,
types and validates the cells. `reading` runs these steps on whole files, and `tailing` on live
sources.
"""
