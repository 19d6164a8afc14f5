"""What the latest sync did, for entry points that return nothing."""

from .._pipeline.collect.inventory import Target, named_parameters, scope_of
from .._pipeline.report import Report
from .._pipeline.state import all_states


def last_report(target: Target) -> Report | None:
    """The report of the latest sync of any of these parameters, by any entry point; or None.

    It does not communicate, so one rank alone may call it.

    Args:
        target: A module, wrapped or not, or anything else that `sync` takes.
    """
    parameters = named_parameters(scope_of(target))[1]
    found = [entry for state in all_states() for entry in state.reports.about(parameters)]
    return max(found)[1] if found else None
