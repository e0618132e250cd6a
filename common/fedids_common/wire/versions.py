"""The versions and limits that the server and the client must agree on."""

PROTOCOL_VERSION = 3
# The version of the feature definitions. Stored models still need the old ones after a change.
FEATURES_VERSION = 1
MAX_MESSAGE_BYTES = 16 * 2**20
