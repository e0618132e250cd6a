"""The paper's experiments, user-defined grid searches, and the report on their results."""
