"""Findings, the cases that group them, and the verdicts and suppressions that decide them."""
