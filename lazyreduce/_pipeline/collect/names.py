"""Modules' tensors by name, and what `exclude=` selects of them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ... import _torch


def walk(modules: Iterable[tuple[str, nn.Module]], buffers: bool) -> tuple[list[str], list[Tensor]]:
    """The parameters or the buffers of modules, each of which comes with its names' prefix."""
    names: list[str] = []
    tensors: list[Tensor] = []
    for prefix, module in modules:
        _torch.walk_module(module, prefix, names, tensors, buffers)
    return names, tensors


def parameters_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The leaves among them. A tied one comes once for each of its names."""
    return [p for p in walk([("", module) for module in modules], False)[1] if p.is_leaf]


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*zip(*walk([("", module)], False)), *zip(*walk([("", module)], True))]


def globs_in(exclude: tuple[Any, ...]) -> list[str]:
    return sorted({item for item in exclude if isinstance(item, str)})


def match_globs(globs: list[str], named: list[tuple[str, Tensor]]) -> dict[str, list[Tensor]]:
    return {glob: [tensor for name, tensor in named if fnmatchcase(name, glob)] for glob in globs}


def tensors_in(exclude: tuple[Any, ...]) -> list[Tensor]:
    """The tensors that are given as such, or by their modules."""
    modules = [item for item in exclude if isinstance(item, nn.Module)]
    tensors = [item for item in exclude if isinstance(item, Tensor)]
    return tensors + [tensor for module in modules for _, tensor in named_tensors(module)]


def ids_in(exclude: tuple[Any, ...]) -> set[int]:
    return set(map(id, tensors_in(exclude)))


def excluded_ids(module: nn.Module, exclude: tuple[Any, ...]) -> set[int]:
    """The ids of the tensors that `exclude` selects, with globs going by this module's names."""
    matches = match_globs(globs_in(exclude), named_tensors(module))
    return ids_in((*exclude, *chain.from_iterable(matches.values())))


def excluded_names(module: nn.Module, exclude: tuple[Any, ...]) -> set[str]:
    """As torch names them, with the prefixes of wrappers."""
    local, named = (
        excluded_ids(module, exclude),
        [*module.named_parameters(), *module.named_buffers()],
    )
    return {name for name, tensor in named if id(tensor) in local}


def ignored_by_ddp(module: nn.Module, names: set[str]) -> tuple[Tensor, ...]:
    """torch's class goes by these names, with the prefixes of wrappers."""
    if not names:
        return ()
    named = [*module.named_parameters(), *module.named_buffers(), *named_tensors(module)]
    return tuple(tensor for name, tensor in named if name in names)


def marked_as_ignored(module: nn.Module) -> tuple[Tensor, ...]:
    """The tensors that a model has asked DDP to leave alone. Only the whole model can ask that."""
    model = module.module if isinstance(module, _torch.TorchDDP) else module
    return ignored_by_ddp(model, _torch.names_ignored_by_ddp(model))
