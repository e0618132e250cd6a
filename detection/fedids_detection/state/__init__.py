"""The typed tables in which a sensor keeps what it has learnt."""
