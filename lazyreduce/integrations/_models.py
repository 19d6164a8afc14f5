"""The models that a framework has set up. A set of them is a mask, with a bit for each model."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from .._options import Options
from .._reducer.hooks import Tracker
from .._reducer.identity import Snapshot, is_same_tensor, is_unchanged, keys_of, snapshot_of
from .._reducer.inventory import (
    globs_in,
    ids_in,
    marked_as_ignored,
    match_globs,
    named_tensors,
    parameters_in,
)
from .._reducer.records import mask_at, mask_of
from .._reducer.table import record_of, records_of


class Models:
    """Numbers the models of one adapter, and finds their tensors. It keeps no model alive."""

    def __init__(self, options: Options) -> None:
        self.options, self.globs = options, globs_in(options.exclude)
        self._models: list[tuple[weakref.ref[nn.Module], Tracker]] = []
        self._deferred: list[nn.Module] = []
        self._marks: dict[int, Snapshot | None] = {}  # From `mark_gradients`, by `keys_of`.
        self._awaits_step = False  # Backward has made the marks, and no clip or step has come.

    def __len__(self) -> int:
        return len(self._models)

    def __contains__(self, model: object) -> bool:
        return any(known() is model for known, _ in self._models)

    def add(self, model: nn.Module) -> None:
        if model not in self:
            tracker = Tracker.of_module(model, may_sum=not self.options.takes_mean)
            self._models.append((weakref.ref(model), tracker))
            tracker.follow_writes()

    def alive(self) -> int:
        return mask_at(self._living())

    def mask_of(self, model: nn.Module) -> int:
        """Returns the model's bit, or 0 if it has not been set up."""
        return mask_at(number for number, known in self._living().items() if known is model)

    def among(self, mask: int) -> list[nn.Module]:
        return [model for number, model in self._living().items() if mask >> number & 1]

    def with_gradients(self, in_use: Sequence[Tensor]) -> int:
        """Leaves out a model whose gradients are all as a step has left them, as a finished one's.

        Those of `in_use` count even so, such as a step's: a write through `.data` leaves no trace.
        """

        def counts(model: nn.Module) -> bool:
            used = set()
            for parameter in parameters_in([model]):
                if (grad := parameter.grad) is not None:
                    if not is_unchanged(grad, record_of(parameter).after_step):
                        return True
                    used.add(id(parameter))
            return bool(used) and not used.isdisjoint(map(id, in_use))

        return mask_at(number for number, model in self._living().items() if counts(model))

    def written_by_backward(self, mask: int) -> int:
        """Returns the models in `mask` that backward has given a gradient since their last sync."""
        return mask_at(
            number
            for number, model in self._living().items()
            if mask >> number & 1
            and any(record.after_backward for record in records_of(parameters_in([model])))
        )

    def parameters(self) -> list[Tensor]:
        return parameters_in(self._living().values())

    def shared_parameters(self) -> list[Tensor]:
        """Returns the parameters that are not excluded."""
        local = ids_in(self.options_for(list(self._living().values())).exclude)
        return [parameter for parameter in self.parameters() if id(parameter) not in local]

    def gradients(self) -> Iterator[Tensor]:
        return (p.grad for p in self.parameters() if p.grad is not None)

    def mark_gradients(self, by_backward: bool = False) -> None:
        """Notes the gradients as the framework has left them, to tell what the script does next."""
        parameters, self._awaits_step = self.parameters(), by_backward
        self._marks = {key: snapshot_of(p.grad) for key, p in zip(keys_of(parameters), parameters)}

    def allow_edits(self) -> None:
        self._awaits_step = False

    def changed_since_marks(self, mask: int) -> int:
        """Returns the models in `mask` in which the program has zeroed or edited a gradient."""

        def has_changed(model: nn.Module) -> bool:
            local = ids_in(self.options_for([model]).exclude)
            shared = [p for p in parameters_in([model]) if id(p) not in local]
            return any(
                p.grad is None
                or not is_same_tensor(p.grad, mark)
                or not (is_unchanged(p.grad, mark) or is_unchanged(p.grad, record.after_backward))
                for p, key, record in zip(shared, keys_of(shared), records_of(shared))
                if (mark := self._marks.get(key))
            )

        living = self._living().items()
        return mask_at(n for n, model in living if mask >> n & 1 and has_changed(model))

    def were_edited(self) -> bool:
        """Whether a gradient was written to or assigned since backward. None is no edit."""
        parameters = self.parameters() if self._awaits_step else []
        return any(
            parameter.grad is not None and not is_unchanged(parameter.grad, self._marks.get(key))
            for key, parameter in zip(keys_of(parameters), parameters)
        )

    @contextlib.contextmanager
    def deferring(self, model: nn.Module) -> Iterator[None]:
        """Inside, `model` is *deferred*: its gradients accumulate unsynced, as in `no_sync`."""
        self._deferred.append(model)
        try:
            yield
        finally:
            self._deferred.remove(model)

    @property
    def is_deferring(self) -> bool:
        return bool(self._deferred)

    def deferred(self) -> int:
        """The models that are inside the framework's no-sync context, or part of one that is."""
        parts = {id(part) for model in self._deferred for part in model.modules()}
        return mask_at(number for number, model in self._living().items() if id(model) in parts)

    def options_for(self, models: list[nn.Module]) -> Options:
        """Returns the options for a sync of these models, with the globs replaced by tensors.

        A glob applies to each model's own names, and need not match in every model.
        """
        exclude = [item for item in self.options.exclude if not isinstance(item, str)]
        for model in models:
            exclude += marked_as_ignored(model)
            for tensors in self._matches([model]).values():
                exclude += tensors
        if hook := self.options.comm_hook:
            numbers = [number for number, model in self._living().items() if model in models]
            hook = replace(hook, target=tuple(numbers))
        return replace(self.options, exclude=tuple(exclude), comm_hook=hook)

    def matched_globs(self) -> int:
        """Returns the mask of the globs in `exclude` that match in some model."""
        return mask_of(map(bool, self._matches(list(self._living().values())).values()))

    def has_local_parameters(self) -> bool:
        """Whether any trainable parameter is excluded, and so stays this rank's own."""
        local = ids_in(self.options_for(list(self._living().values())).exclude)
        return bool(local) and any(id(p) in local and p.requires_grad for p in self.parameters())

    def follow_writes(self) -> None:
        """Hooks the parameters that have been added or replaced since the last step."""
        for _, tracker in self._models:
            tracker.follow_writes()

    def _matches(self, models: list[nn.Module]) -> dict[str, list[Tensor]]:
        named = [entry for model in models if self.globs for entry in named_tensors(model)]
        return match_globs(self.globs, named)

    def _living(self) -> dict[int, nn.Module]:
        models = enumerate(known() for known, _ in self._models)
        return {number: model for number, model in models if model is not None}
