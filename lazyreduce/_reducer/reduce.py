"""Replaces each rank's gradients by their weighted sum, once the ranks have agreed."""

from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._options import Options
from .._torch import multiply_each, profiled
from . import sparse
from .buckets import BucketRunner
from .comm_hook import HookedReduction
from .gradients import (
    GradientFormat,
    LocalGradients,
    blank_gradient,
    in_layout_of,
    is_writable,
    sharing_memory,
    writable_copy,
)
from .inline import InlineMessage
from .inventory import Inventory
from .plan import Scaling, wire_dtype_of
from .records import Holders, indices_in, mask_at
from .state import GroupState


class Reduction:
    """Sums the gradients of the `pending` parameters. `held` says which ranks have each."""

    def __init__(
        self,
        state: GroupState,
        inventory: Inventory,
        local: LocalGradients,
        options: Options,
        held: Holders,
        pending: int,
        scaling: Scaling,
    ) -> None:
        self._state, self._inventory, self._local, self._options = state, inventory, local, options
        self._held, self._pending, self._scaling = held, pending, scaling
        self._mine = local.present & held.anywhere if options.weight else 0
        # A rank with `weight=0` sends zeros, which need no scaling.
        self._before = scaling.before(options.weight) if options.weight else 1.0

    def run(
        self,
        runner: BucketRunner,
        formats: list[Any],
        usual: int,
        without_grad: int,
        inline: InlineMessage,
        owners: tuple[int, ...] | None,
    ) -> int:
        """Moves the gradients, writes the sums to `.grad`, and returns the payload in bytes."""
        dtypes, sums = self._resolve(formats, usual) if formats else ({}, {})
        dense = self._held.within(~mask_at(sums)) if sums else self._held
        if inline.has_all_of(dense.anywhere) and not dtypes:
            nbytes = self._add_inline(inline)
        elif self._options.comm_hook is not None and dist.is_initialized():
            nbytes = self._through_hook(dense.anywhere, without_grad & ~mask_at(sums), dtypes)
        else:
            nbytes = self._through_buckets(runner, dense, dtypes, owners, finish=not sums)
        if sums:
            results = sparse.add_up(runner, list(sums.values()), self._before, self._scaling.after)
            for i, result in zip(sums, results):
                parameter = self._inventory.parameters[i]
                parameter.grad = in_layout_of(parameter, result)
                nbytes += sums[i].payload_bytes
        return nbytes

    def _add_inline(self, inline: InlineMessage) -> int:
        grads, manifest = self._make_writable(inline.mask, {}, None), self._inventory.manifest
        return self._state.inline.add_up(manifest, inline, self._options, self._scaling, grads)

    def _through_buckets(
        self,
        runner: BucketRunner,
        dense: Holders,
        dtypes: dict[int, torch.dtype],
        owners: tuple[int, ...] | None,
        finish: bool,
    ) -> int:
        options, group, manifest = self._options, self._state.group, self._inventory.manifest
        if group.size == 1:
            owners = (0,) * manifest.parameter_count
        with profiled("plan"):
            plan = self._state.plan_gradients(
                manifest,
                dense,
                tuple(dtypes.items()),
                owners,
                options.comm_dtype,
                options.bucket_mb,
            )
        grads = self._make_writable(dense.anywhere, dtypes, plan.overwritten)
        before, after = self._before, self._scaling.after
        runner.move(plan.transfers, grads, before, after, layout=manifest, finish=finish)
        if before * after != 1 and (kept := plan.kept.get(group.rank)):
            multiply_each([grads[i] for i in kept], before * after)
        return plan.payload_bytes

    def _through_hook(self, dense: int, without_grad: int, dtypes: dict[int, torch.dtype]) -> int:
        options, grads = self._options, self._make_writable(dense, dtypes, frozenset())
        if not self._held.anywhere:
            return 0
        hooked = HookedReduction(
            self._state.group,
            options.comm_hook,
            self._inventory,
            dense | without_grad,
            options.bucket_mb,
        )
        return hooked.run(grads, dense, self._before, self._scaling.after)

    def _make_writable(
        self, wanted: int, dtypes: dict[int, torch.dtype], overwritten: frozenset[int] | None
    ) -> list[Any]:
        """Gives each wanted parameter a dense `.grad` of its own that holds this rank's term.

        A rank without a term gets zeros, except at the positions in `overwritten`, which the
        transfer only writes. None stands for all positions.
        """
        inventory, local, mine = self._inventory, self._local, self._mine
        parameters, grads, present = inventory.parameters, local.grads, local.present
        usual_dtypes = inventory.manifest.grad_dtypes

        def replace(i: int, grad: Tensor | None) -> None:
            parameters[i].grad = grads[i] = grad

        for i in indices_in(present & self._pending & ~wanted & ~mine):
            replace(i, None)
        kept = indices_in(present & wanted)
        if local.may_need_copy or dtypes:
            for i in set(kept).intersection([*local.may_need_copy, *dtypes]):
                dtype = dtypes.get(i, usual_dtypes[i])
                if local.unusual >> i & 1 or not is_writable(parameters[i], grads[i], dtype):
                    replace(i, writable_copy(parameters[i], grads[i], dtype))
        bystanders = []
        if inventory.excluded or present & ~self._pending:
            others = [p.grad for p in inventory.excluded if p.is_leaf]
            others += [grads[i] for i in indices_in(present & ~self._pending)]
            bystanders = [g for g in others if type(g) is Tensor and g.layout is torch.strided]
        for position in sharing_memory([grads[i] for i in kept], bystanders):
            i = kept[position]
            replace(i, writable_copy(parameters[i], grads[i], grads[i].dtype))
        for i in indices_in(wanted & ~mine):
            if grads[i] is None:
                replace(i, blank_gradient(parameters[i], dtypes.get(i, usual_dtypes[i])))
            if overwritten is not None and i not in overwritten:
                grads[i].zero_()
        return grads

    def _resolve(
        self, formats: list[Any], usual: int
    ) -> tuple[dict[int, torch.dtype], dict[int, sparse.SparseSum]]:
        """Decides the format of each sum that has a term in `formats`.

        Returns, by position, the dtypes of the dense sums, and the sparse sums. As in autograd, a
        sum is sparse only if all its terms are, and has their widest dtype.
        """
        group, by_parameter = self._state.group, dict[int, list[GradientFormat]]()
        for term in map(GradientFormat._make, formats):
            if self._held.anywhere >> term.position & 1:
                by_parameter.setdefault(term.position, []).append(term)
        dtypes, sums = {}, {}
        for i, terms in sorted(by_parameter.items()):
            spec = self._inventory.manifest.specs[i]
            kinds = [(getattr(torch, term.dtype), term.sparse_dim) for term in terms]
            if usual >> i & 1:
                kinds.append((spec.grad_dtype, None))
            dtype = reduce(torch.promote_types, [dtype for dtype, _ in kinds])
            sparse_dim, *others = {sparse_dim for _, sparse_dim in kinds}
            if sparse_dim is None or others:
                dtypes[i] = dtype
                continue
            rows = {term.rank: term.rows for term in terms}
            counts = [rows.get(rank, 0) for rank in range(group.size)]
            mine = self._local.grads[i] if group.rank in rows else None
            wire_dtype = wire_dtype_of(dtype, self._options.comm_dtype if group.size > 1 else None)
            sums[i] = sparse.SparseSum(spec, dtype, wire_dtype, sparse_dim, counts, mine)
        return dtypes, sums
