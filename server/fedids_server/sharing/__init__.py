"""The intel that sites share: confirmed controllers and sightings."""
