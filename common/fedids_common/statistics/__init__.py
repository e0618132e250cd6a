"""Statistics that the server aggregates from site summaries, without seeing any rows."""
