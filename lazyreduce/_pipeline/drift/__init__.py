"""Notices replicas that have come to differ, which is how nearly every silent fault ends."""
