"""The parts of `python -m lazyreduce.check`."""
