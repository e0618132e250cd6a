"""One module for each input format. `registry` selects among them."""
