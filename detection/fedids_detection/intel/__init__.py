"""Intel in a federation: what a site exports, what it has received, and how flows match that."""
