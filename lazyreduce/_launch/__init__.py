"""Joins a job: reads the launcher's variables, chooses the devices, and meets the other ranks."""
