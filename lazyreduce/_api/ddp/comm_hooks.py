"""The class's communication hooks."""

from typing import Any, NoReturn

from ..._errors import NO_COMM_HOOKS


class CommHooks:
    def register_comm_hook(self, state: object, hook: Any) -> NoReturn:
        raise NotImplementedError(NO_COMM_HOOKS)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> NoReturn:
        self.register_comm_hook(None, None)
