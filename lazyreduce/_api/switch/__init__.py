"""The switch: torch's DDP class builds ours, here and in child processes.

No name is rebound. The class object stays torch's and only its `__init__` is replaced, so it does
not matter who has imported or subclassed it, or when.
"""
