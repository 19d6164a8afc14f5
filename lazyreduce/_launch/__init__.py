"""Joining a job and leaving it: the launcher, the devices, the rendezvous, and the exit."""
