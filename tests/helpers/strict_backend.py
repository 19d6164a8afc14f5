"""A stand-in for NCCL over Gloo: it refuses what NCCL refuses, and delivers only at wait()."""

import torch
import torch.distributed as dist

NCCL_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
}


def register():
    dist.Backend.register_backend("strict", StrictGroup, devices=["cpu"])


def _raw(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8)


def _admit(tensor, options=None):
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        raise ValueError("Tensors must be dense and contiguous")
    if tensor.dtype not in NCCL_DTYPES:
        raise TypeError(f"Unsupported dtype {tensor.dtype}")
    # AVG and PREMUL_SUM exist in NCCL, but have given wrong results.
    if options is not None and options.reduceOp != dist.ReduceOp.SUM:
        raise ValueError("Only SUM is allowed")
    return tensor.detach().clone()


class LateWork(dist.Work):
    """Until wait(), outputs hold garbage, and neither they nor inputs may be written to."""

    def __init__(self, work, deliveries, inputs=()):
        super().__init__()
        self._work, self._deliveries = work, deliveries
        for output, _ in deliveries:
            _raw(output).fill_(0xFF)
        busy = [*inputs, *(output for output, _ in deliveries)]
        self._untouched = [(tensor, _raw(tensor).clone()) for tensor in busy]
        StrictGroup.in_flight += 1
        StrictGroup.most_in_flight = max(StrictGroup.most_in_flight, StrictGroup.in_flight)

    def is_completed(self):
        return self._work.is_completed()

    def wait(self, timeout=None):
        assert not timeout, "a timeout makes NCCL block the host"
        self._work.wait()
        for tensor, before in self._untouched:
            assert torch.equal(_raw(tensor), before), "a tensor was written to while in flight"
        for output, result in self._deliveries:
            output.detach().copy_(result)
        StrictGroup.in_flight -= 1
        return True


class StrictGroup(dist.ProcessGroup):
    in_flight = most_in_flight = 0

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "strict"

    def allreduce(self, tensors, options):
        result = _admit(tensors[0], options)
        return LateWork(self._gloo.allreduce([result]), [(tensors[0], result)])

    def reduce(self, tensors, options):
        result = _admit(tensors[0], options)
        work = self._gloo.reduce(result, options.rootRank)
        if self.rank() == options.rootRank:
            return LateWork(work, [(tensors[0], result)])
        return LateWork(work, [], tensors)

    def broadcast(self, tensors, options):
        result = _admit(tensors[0])
        work = self._gloo.broadcast(result, options.rootRank)
        if self.rank() == options.rootRank:
            return LateWork(work, [], tensors)
        return LateWork(work, [(tensors[0], result)])

    def allgather(self, outputs, inputs, options=None):
        results = [_admit(output) for output in outputs[0]]
        work = self._gloo.allgather([results], [_admit(inputs[0])])
        return LateWork(work, list(zip(outputs[0], results)), inputs)
