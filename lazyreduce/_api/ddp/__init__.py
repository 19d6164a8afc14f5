"""The class that takes the place of torch's DDP."""
