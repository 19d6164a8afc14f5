"""The two ways of moving a flat tensor between ranks."""
