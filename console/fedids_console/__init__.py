"""The web interface in which an analyst reads and decides a sensor's cases.

`server` listens, `authentication` admits a request, and the `*_pages` modules answer it.
"""
