"""Step 1: finds this rank's tensors and gradients. It changes nothing."""
