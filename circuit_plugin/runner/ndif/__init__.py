"""Running work on an NDIF server, through nnsight, with no weights on the client."""
