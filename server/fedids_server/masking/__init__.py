"""The server's side of the masked sum protocol: it relays messages and learns only the total."""
