"""The optimizer that `wrap_optimizer` returns, and the sharding of its state."""
