"""Real federations for tests to drive. The benchmarks use them too, through a link."""
