"""Reads the launcher's variables and chooses the ranks' devices. Nothing here communicates."""
