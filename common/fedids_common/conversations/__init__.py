"""The conversation model: its features, its generated examples and its scorer."""
