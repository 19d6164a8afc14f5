"""These names have moved to `_launch.launchers`."""

from .._launch.launchers import is_one_of_several as is_one_of_several
