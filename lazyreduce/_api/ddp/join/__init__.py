"""`join`: a rank that has run out of data goes on taking part in what the others do.

torch's ranks expect the same collectives after each forward. Ours depend on the step, so the active
ranks announce each, and the joined ones follow.
"""
