"""The description of a target's tensors, which the ranks compare. It holds no tensor."""

import hashlib
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import metadata_guard


class Spec(NamedTuple):
    """The description of one parameter or buffer."""

    key: str  # The name; for a tied tensor, the one that sorts first, whatever their order here.
    name: str
    shape: torch.Size
    dtype: torch.dtype
    grad_dtype: torch.dtype
    device: torch.device
    place: str  # The device as the ranks can compare it: cuda#1 is this rank's second GPU.
    layout: torch.layout
    is_buffer: bool

    def description(self) -> tuple[str, ...]:
        """Returns what must be equal on all ranks, in the words of an error."""
        dtypes = str(self.dtype)
        if self.grad_dtype != self.dtype:
            dtypes += f" with {self.grad_dtype} gradients"
        role = "buffer" if self.is_buffer else "parameter"
        return str(tuple(self.shape)), dtypes, self.place, str(self.layout), role


@dataclass(frozen=True, eq=False)
class Manifest:
    """The specs of a target's parameters, sorted by key, and then those of its buffers.

    Masks and positions throughout `_reducer/` refer to this order, which is the same on all ranks.
    """

    specs: tuple[Spec, ...]
    parameter_count: int
    positions: tuple[int, ...]  # For each spec, its index in the target's own order.
    strides: tuple[tuple[int, ...] | None, ...]

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.descriptions())

    @cached_property
    def strides_digest(self) -> bytes:
        return digest_of(self.strides)

    @cached_property
    def parameters_digest(self) -> bytes:
        """A digest of the parameters and their strides, which leaves the buffers out."""
        specs = self.specs[: self.parameter_count]
        return digest_of([(s.key, s.description(), t) for s, t in zip(specs, self.strides)])

    @cached_property
    def all_parameters(self) -> int:
        """The mask that has a bit for every parameter."""
        return (1 << self.parameter_count) - 1

    @cached_property
    def shapes(self) -> list[torch.Size]:
        return [spec.shape for spec in self.specs[: self.parameter_count]]

    @cached_property
    def grad_dtypes(self) -> list[torch.dtype]:
        return [spec.grad_dtype for spec in self.specs[: self.parameter_count]]

    @cached_property
    def numels(self) -> list[int]:
        return [math.prod(spec.shape) for spec in self.specs]

    @cached_property
    def gradient_bytes(self) -> int:
        return sum(numel * dtype.itemsize for numel, dtype in zip(self.numels, self.grad_dtypes))

    @cached_property
    def device_types(self) -> list[str]:
        return sorted({spec.device.type for spec in self.specs})

    @cached_property
    def accelerator(self) -> torch.device | None:
        return next((spec.device for spec in self.specs if spec.device.type != "cpu"), None)

    @cached_property
    def is_plain_cpu(self) -> bool:
        """Whether all tensors are on the CPU, and the gradients are all float32 or all float64."""
        dtypes = set(self.grad_dtypes)
        return self.device_types == ["cpu"] and dtypes in ({torch.float32}, {torch.float64})

    def descriptions(self) -> dict[str, tuple[str, ...]]:
        return {spec.key: spec.description() for spec in self.specs}

    def names(self, indices: list[int]) -> tuple[str, ...]:
        """Returns the names of the tensors at these indices, in the target's own order."""
        return tuple(self.specs[i].name for i in sorted(indices, key=self.positions.__getitem__))


def digest_of(value: Any) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()


class Entries(NamedTuple):
    """A target's parameters, then its buffers, in its own order. `keys` are as in `Spec`."""

    names: list[str]
    keys: list[str]
    tensors: list[Tensor]
    parameter_count: int

    def dtensor_descriptions(self) -> dict[str, tuple[str, ...]]:
        """Returns what `Spec.description` does, for DTensors, whose shards differ between ranks."""

        def describe(position: int, tensor: Any) -> tuple[str, ...]:
            mesh, role = tensor.device_mesh, "parameter" if position < count else "buffer"
            dims = zip(tensor.placements, mesh.mesh_dim_names or range(mesh.ndim), mesh.shape)
            layout = ", ".join(f"{how!r} along {name!r} of {size}" for how, name, size in dims)
            return str(tuple(tensor.shape)), str(tensor.dtype), tensor.device.type, layout, role

        count = self.parameter_count
        return {key: describe(i, t) for i, (key, t) in enumerate(zip(self.keys, self.tensors))}

    def grad_dtypes(self) -> list[torch.dtype | None]:
        parameters = self.tensors[: self.parameter_count]
        if hasattr(Tensor, "grad_dtype"):
            return list(map(attrgetter("grad_dtype"), parameters))
        return [None] * len(parameters)


class _KnownManifest(NamedTuple):
    names: list[str]
    keys: list[str]
    grad_dtypes: list[torch.dtype | None]
    is_like: Callable[..., bool]  # From `metadata_guard`.
    manifest: Manifest


class Manifests:
    """A group's recent manifests. Sorting and hashing are done once for each structure."""

    def __init__(self) -> None:
        self._known: deque[_KnownManifest] = deque(maxlen=16)
        self._build = lru_cache(maxsize=16)(_build)
        # By manifest and mask of gradients: a list in which `find_gradients` caches one guard.
        self.gradient_guard: Callable[[Manifest, int], list[Callable[..., bool]]] = lru_cache(16)(
            lambda manifest, mask: []
        )

    def recognise(self, entries: Entries) -> Manifest | None:
        """Returns a remembered manifest whose names and metadata match these entries, or None."""
        for known in tuple(self._known):
            if (
                known.names == entries.names
                and known.keys == entries.keys
                and known.is_like(*entries.tensors)
                and known.grad_dtypes == entries.grad_dtypes()
            ):
                return known.manifest
        return None

    def describe(self, entries: Entries, remember: bool) -> Manifest:
        """Builds the entries' manifest. With `remember`, `recognise` may find it from then on."""
        names, keys, tensors, count = entries
        grad_dtypes, strided = entries.grad_dtypes(), torch.strided
        manifest = self._build(
            tuple(names),
            tuple(keys),
            tuple([tensor.shape for tensor in tensors]),
            tuple([tensor.dtype for tensor in tensors]),
            tuple(grad_dtypes),
            tuple([tensor.device for tensor in tensors]),
            tuple([t.stride() if t.layout is strided else t.layout for t in tensors]),
        )
        others = {*map(type, tensors[:count])} - {nn.Parameter}
        others |= {*map(type, tensors[count:])} - {Tensor}
        is_ordinary = not others and None not in manifest.strides
        if remember and is_ordinary and (is_like := metadata_guard(tensors)):
            self._known.appendleft(_KnownManifest(names, keys, grad_dtypes, is_like, manifest))
        return manifest


def _build(
    names: tuple[str, ...],
    keys: tuple[str, ...],
    shapes: tuple[torch.Size, ...],
    dtypes: tuple[torch.dtype, ...],
    grad_dtypes: tuple[torch.dtype | None, ...],
    devices: tuple[torch.device, ...],
    layouts: tuple[Any, ...],
) -> Manifest:
    count = len(grad_dtypes)
    positions = sorted(range(len(keys)), key=lambda i: (i >= count, keys[i]))
    places: dict[torch.device, str] = {}
    for device in dict.fromkeys(devices[i] for i in positions):
        earlier = sum(other.type == device.type for other in places)
        places[device] = f"{device.type}#{earlier}" if earlier else device.type
    strides = tuple(layouts[i] if isinstance(layouts[i], tuple) else None for i in positions)
    specs = tuple(
        Spec(
            keys[i],
            names[i],
            shapes[i],
            dtypes[i],
            (grad_dtypes[i] if i < count else None) or dtypes[i],
            devices[i],
            places[devices[i]],
            layouts[i] if stride is None else torch.strided,
            i >= count,
        )
        for i, stride in zip(positions, strides)
    )
    return Manifest(specs, count, tuple(positions), strides)
