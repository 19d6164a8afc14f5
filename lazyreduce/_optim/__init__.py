"""The optimizer wrapper: sync what is not synced yet, check for overflow, clip, step."""
