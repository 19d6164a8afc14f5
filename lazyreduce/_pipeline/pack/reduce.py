"""Replaces each rank's gradients by their weighted sum, once the ranks have agreed."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._options import Options
from ..._torch import multiply_each, profiled
from ..collect.gradients import (
    GradientFormat,
    LocalGradients,
    blank_gradient,
    is_fit,
    overlapping,
    own_copy,
)
from ..collect.inventory import Inventory
from ..collect.layouts import in_layout_of
from ..masks import indices_in, mask_at, union
from ..plan import Scaling, plan_gradients, wire_dtype_of
from . import sparse
from .buckets import BucketRunner


class Reduction(NamedTuple):
    inventory: Inventory
    survey: LocalGradients
    options: Options
    rank: int
    held: list[int]  # By rank, like the formats: the gradients that count.
    formats: list[dict[int, tuple[Any, ...]]]
    scaling: Scaling

    def run(self, runner: BucketRunner, owners: tuple[int, ...] | None) -> int:
        """Returns the payload in bytes. With `owners`, only they get the dense results."""
        dtypes, sparse_sums = self._resolve_formats()
        dense = [mask & ~mask_at(sparse_sums) for mask in self.held] if sparse_sums else self.held
        options, before, after = self.options, self.scaling.before[self.rank], self.scaling.after
        with profiled("plan"):
            plan = plan_gradients(
                self.inventory.manifest,
                dense,
                dtypes,
                owners,
                options.comm_dtype,
                options.bucket_mb,
            )
        grads = self.make_writable(union(dense), dtypes, plan.overwritten)
        runner.move(plan.transfers, grads, before or 1.0, after)
        if before * after != 1 and (kept := plan.kept.get(self.rank)):
            multiply_each([grads[i] for i in kept], before * after)
        if sparse_sums:
            sums = list(sparse_sums.values())
            results = sparse.add_up(runner, sums, before, after, options.bucket_mb)
            for i, result in zip(sparse_sums, results):
                parameter = self.inventory.parameters[i]
                parameter.grad = in_layout_of(parameter, result)
        return plan.payload_bytes + sum(total.payload_bytes for total in sparse_sums.values())

    def make_writable(
        self, wanted: int, dtypes: dict[int, torch.dtype], overwritten: frozenset[int] | None
    ) -> list[Any]:
        """Gives each wanted parameter a dense `.grad` of its own that holds this rank's term.

        `overwritten` says which need no zeros; None stands for all.
        """
        parameters, grads = self.inventory.parameters, self.survey.grads
        usual_dtypes, present = self.inventory.manifest.grad_dtypes, self.survey.present

        def replace(i: int, grad: Tensor | None) -> None:
            parameters[i].grad = grads[i] = grad

        mine = self.held[self.rank]
        for i in indices_in(present & ~wanted & ~mine):
            replace(i, None)
        kept = indices_in(present & wanted)
        if self.survey.suspects or dtypes:
            for i in set(kept).intersection([*self.survey.suspects, *dtypes]):
                dtype = dtypes.get(i, usual_dtypes[i])
                if i in self.survey.formats or not is_fit(parameters[i], grads[i], dtype):
                    replace(i, own_copy(parameters[i], grads[i], dtype))
        local = [p.grad for p in self.inventory.excluded if p.is_leaf]
        bystanders = [g for g in local if type(g) is Tensor and g.layout is torch.strided]
        for position in overlapping([grads[i] for i in kept], bystanders):
            i = kept[position]
            replace(i, own_copy(parameters[i], grads[i], grads[i].dtype))
        for i in indices_in(wanted & ~mine):
            if grads[i] is None:
                replace(i, blank_gradient(parameters[i], dtypes.get(i, usual_dtypes[i])))
            if overwritten is not None and i not in overwritten:
                grads[i].zero_()
        return grads

    def _resolve_formats(self) -> tuple[dict[int, torch.dtype], dict[int, sparse.SparseSum]]:
        """As in autograd, a sum is sparse only if all its terms are, and has their widest dtype."""
        dtypes, sums = {}, {}
        for i in sorted(set().union(*self.formats)):
            spec = self.inventory.manifest.specs[i]
            usual = GradientFormat(str(spec.grad_dtype).removeprefix("torch."), None, 0)
            terms = {
                rank: GradientFormat(*formats.get(i, usual))
                for rank, (mask, formats) in enumerate(zip(self.held, self.formats))
                if mask >> i & 1
            }
            dtype = reduce(torch.promote_types, [getattr(torch, t.dtype) for t in terms.values()])
            sparse_dim, *others = {term.sparse_dim for term in terms.values()}
            if sparse_dim is None or others:
                dtypes[i] = dtype
                continue
            comm_dtype = self.options.comm_dtype if len(self.held) > 1 else None
            counts = [terms[rank].rows if rank in terms else 0 for rank in range(len(self.held))]
            mine = self.survey.grads[i] if self.rank in terms else None
            wire_dtype = wire_dtype_of(dtype, comm_dtype)
            sums[i] = sparse.SparseSum(spec, dtype, wire_dtype, sparse_dim, counts, mine)
        return dtypes, sums
