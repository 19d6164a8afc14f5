"""Reads a `DeviceMesh` from this rank's place in it: its ranks, and their process groups."""

import math
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch

Ranks = tuple[int, ...]  # Global ranks, in ascending order.


def ranks_in(mesh: DeviceMesh) -> Ranks:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def ranks_along(mesh: DeviceMesh) -> list[Ranks]:
    """Returns, for each dimension, the ranks whose coordinates differ from ours only in that."""
    grid: Any = mesh.mesh
    here = tuple(mesh.get_coordinate() or ())
    lines = [grid[(*here[:dim], slice(None), *here[dim + 1 :])] for dim in range(len(here))]
    return [tuple(sorted(line.tolist())) for line in lines]


def name_dimensions(mesh: DeviceMesh, dims: Iterable[int] | None = None) -> str:
    """Returns words such as "mesh dimension 'dp'", by default for all of the mesh's dimensions."""
    names = mesh.mesh_dim_names or range(mesh.ndim)
    chosen = [repr(names[dim]) for dim in (range(mesh.ndim) if dims is None else dims)]
    return f"mesh dimension{'s' * (len(chosen) > 1)} {', '.join(chosen)}"


def group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    """Returns the process group of all the mesh's ranks.

    A mesh of several dimensions that is not the whole world has no such group at first. torch then
    makes one, and every rank of the world must call this.
    """
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in the mesh. Call lazyreduce only on the mesh's ranks.")
    if mesh.ndim == 1:
        return mesh.get_group()
    if mesh.size() == dist.get_world_size() and (world := dist.group.WORLD):
        return world
    return _torch.flattened(mesh).get_group()


def group_along(ranks: Ranks, meshes: list[DeviceMesh]) -> tuple[dist.ProcessGroup, str] | None:
    """Finds the dimensions that span just these ranks. Returns their group and their names."""
    for mesh in [*map(_torch.root_mesh, meshes), *meshes]:
        lines = ranks_along(mesh)
        dims = [dim for dim, line in enumerate(lines) if len(line) > 1 and {*line} <= {*ranks}]
        if math.prod(len(lines[dim]) for dim in dims) != len(ranks):
            continue
        if len(dims) == 1:
            return mesh.get_group(dims[0]), name_dimensions(mesh, dims)
        if names := mesh.mesh_dim_names:
            return group_of(mesh[tuple(names[dim] for dim in dims)]), name_dimensions(mesh, dims)
    return None
