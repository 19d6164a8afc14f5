"""Finding, hearing from and losing the other ranks."""
