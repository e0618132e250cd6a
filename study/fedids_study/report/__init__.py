"""The report of a study: one self-contained HTML page, with CSV, LaTeX and image files."""

from fedids_study.report.page import write_report

__all__ = ["write_report"]
