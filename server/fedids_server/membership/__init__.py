"""Site membership: certificates, join tokens, client sessions and the quorum."""
