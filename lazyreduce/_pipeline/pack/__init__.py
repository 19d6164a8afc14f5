"""Step 4: carries out the plan. It fills in zeros, packs, transfers and unpacks."""
