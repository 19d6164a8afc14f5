"""The ways of moving a flat tensor between ranks."""
