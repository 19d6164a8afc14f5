"""For tests/libraries."""

import functools
import warnings

import training_cases as cases


def on_two_ranks(test):
    """As if under torchrun. What the libraries and torch deprecate in each other is no error."""

    @functools.wraps(test)
    def lenient(**kwargs):
        for kind in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", kind)
        test(**kwargs)

    return cases.on_two_ranks(lenient)
