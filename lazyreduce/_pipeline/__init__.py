"""One sync: collect, agree, plan, pack. `steps.py` runs them in order."""
