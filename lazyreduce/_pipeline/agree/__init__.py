"""Step 2: the ranks compare what they found, before any data moves."""
