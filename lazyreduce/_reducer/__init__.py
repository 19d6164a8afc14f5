"""What every entry point syncs with. Begin at `steps.py`, which has one sync from start to end."""
