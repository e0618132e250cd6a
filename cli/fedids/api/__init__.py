"""The Python API, which docs/python.md describes, and the functions behind the commands."""
