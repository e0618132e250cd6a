"""The client: it joins a site to a federation, trains on the site's flows and receives models."""
