"""The machinery behind every entry point. Begin at `steps.py`: one sync from start to end."""
