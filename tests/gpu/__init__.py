"""Tests that `make test-gpu` runs on NCCL, and `make test` on the simulated device."""
