"""Overlap with backward: gradients that are likely to come are reduced as soon as they do.

The sum is linear, so a wrong guess needs no undoing. An early gradient is taken out of `.grad`, and
a missing one counts as zeros. Whatever backward adds later is synced as usual, and the two results
are added.
"""
