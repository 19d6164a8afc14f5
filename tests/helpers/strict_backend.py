"""A stand-in for NCCL over Gloo: it refuses what NCCL refuses, and delivers only at wait()."""

import functools
import threading
import time

import torch
import torch.distributed as dist
from simulated import meter, on_host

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
# AVG and PREMUL_SUM exist in NCCL, but have given wrong results.
_OPERATIONS = (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN)


def register(device_type="cpu"):
    """The backend carries tensors of one kind of device, and refuses all others."""
    create = functools.partial(StrictGroup, device_type)
    dist.Backend.register_backend("strict", create, devices=[device_type])
    # torch 2.16 cannot attach its recorder to a group that is written in Python.
    dist.distributed_c10d._maybe_attach_flight_recorder = lambda *_: None


def _raw(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def _operation(options):
    for operation in _OPERATIONS:
        if options is None or options.reduceOp == operation:
            return operation
    raise ValueError("Only SUM, MAX and MIN are allowed")


class LateWork(dist.Work):
    """Until wait(), outputs hold garbage, and neither they nor inputs may be written to."""

    def __init__(self, name, work, deliveries, inputs=()):
        super().__init__()
        meter.charge("collectives", name)
        self._work, self._deliveries = work, deliveries
        self._outputs = [output for output, _ in deliveries]
        for output in self._outputs:
            _raw(_memory(output)).fill_(0xFF)
        busy = [_raw(_memory(tensor)) for tensor in (*inputs, *self._outputs)]
        self._untouched = [(memory, memory.clone()) for memory in busy]
        self._is_delivered = False
        StrictGroup.in_flight += 1
        StrictGroup.most_in_flight = max(StrictGroup.most_in_flight, StrictGroup.in_flight)

    def is_completed(self):
        return self._work.is_completed()

    def wait(self, timeout=None):
        assert not timeout, "a timeout makes NCCL block the host"
        if self._is_delivered:
            return True
        self._work.wait()
        for memory, before in self._untouched:
            assert torch.equal(memory, before), "a tensor was written to while in flight"
        for output, result in self._deliveries:
            _memory(output).copy_(result.view(output.shape))
        self._is_delivered = True
        StrictGroup.in_flight -= 1
        return True

    def get_future(self):
        """For torch's DDP."""
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future


def _memory(tensor):
    return on_host(tensor.detach())


class StrictGroup(dist.ProcessGroup):
    in_flight = most_in_flight = 0

    def __init__(self, device_type, store, rank, size, timeout):
        super().__init__(rank, size)
        self._device_type = device_type
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "strict"

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self._gloo._get_sequence_number_for_group()

    @property
    def _device_types(self):
        """Tells torch's object collectives where to put their bytes."""
        return [torch.device(self._device_type)]

    def _admit(self, tensor):
        """Returns a copy on the host."""
        if tensor.device.type != self._device_type:
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            raise ValueError("Tensors must be dense and contiguous")
        if tensor.dtype not in NCCL_DTYPES:
            raise TypeError(f"Unsupported dtype {tensor.dtype}")
        return _memory(tensor).clone()

    def _admit_flat(self, whole, share):
        """Returns copies of both, the first with a row for each rank."""
        copies = self._admit(whole), self._admit(share)
        if whole.dtype != share.dtype:
            raise TypeError("The input and the output must have the same type")
        if whole.numel() != self.size() * share.numel():
            raise ValueError("One tensor must be world_size times the size of the other")
        offset = share.data_ptr() - whole.data_ptr()
        if -share.nbytes < offset < whole.nbytes and offset != self.rank() * share.nbytes:
            raise ValueError("In place, the smaller tensor must be this rank's part of the larger")
        return copies[0].view(self.size(), share.numel()), copies[1].view(-1)

    def allreduce(self, tensors, options=None):
        result = self._admit(tensors[0])
        work = self._gloo.allreduce([result], _operation(options))
        return LateWork("all_reduce", work, [(tensors[0], result)])

    def reduce(self, tensors, options):
        result = self._admit(tensors[0])
        work = self._gloo.reduce(result, options.rootRank, _operation(options))
        if self.rank() == options.rootRank:
            return LateWork("reduce", work, [(tensors[0], result)])
        return LateWork("reduce", work, [], tensors)

    def broadcast(self, tensors, options):
        result = self._admit(tensors[0])
        work = self._gloo.broadcast(result, options.rootRank)
        if self.rank() == options.rootRank:
            return LateWork("broadcast", work, [], tensors)
        return LateWork("broadcast", work, [(tensors[0], result)])

    def allgather(self, outputs, inputs, options=None):
        results = [self._admit(output) for output in outputs[0]]
        work = self._gloo.allgather([results], [self._admit(inputs[0])])
        return LateWork("all_gather", work, list(zip(outputs[0], results)), inputs)

    def gather(self, outputs, inputs, options):
        results = [[self._admit(output) for output in some] for some in outputs]
        work = self._gloo.gather(results, [self._admit(inputs[0])], options)
        deliveries = list(zip(outputs[0], results[0])) if outputs else []
        return LateWork("gather", work, deliveries, inputs)

    def all_gather_single(self, output, input, options=None):
        rows, mine = self._admit_flat(output, input)
        work = self._gloo.allgather([list(rows)], [mine])
        return LateWork("all_gather", work, [(output, rows)], [input])

    def reduce_scatter_single(self, output, input, options=None):
        rows, _ = self._admit_flat(input, output)
        work = self._gloo.allreduce([rows], _operation(options))
        return LateWork("reduce_scatter", work, [(output, rows[self.rank()])], [input])

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def send(self, tensors, destination, tag=0):
        work = self._gloo.send([self._admit(tensors[0])], destination, 0)  # NCCL ignores tags.
        return LateWork("send", work, [], tensors)

    def recv(self, tensors, source, tag=0):
        result = self._admit(tensors[0])
        return LateWork("recv", self._gloo.recv([result], source, 0), [(tensors[0], result)])

    def barrier(self, opts=None):
        meter.charge("syncs", "barrier")
        return LateWork("barrier", self._gloo.barrier(), [])


def register_hazardous():
    """Registers `HazardousGroup` as "hazardous", in the way that torch 2.14 registers NCCL."""

    def create(options, _):
        arguments = options.store, options.group_rank, options.group_size, options.timeout
        return HazardousGroup("cpu", *arguments)

    register()
    dist.Backend.register_backend("hazardous", create, extended_api=True, devices=["cpu"])


class HazardousGroup(StrictGroup):
    """Also has the habits of NCCL that matter when a rank is lost or leaves.

    - The first launch of each operation blocks, with no deadline, until all ranks have made it.
    - After `abort`, a rank adds nothing to a sum, but the other ranks still finish without error.
    - With a `lag`, a rank's data is still on the way when the other ranks have finished. If one of
      them aborts meanwhile, the data never comes.
    """

    made = ()  # All of this process's, in order.
    lag = 0

    def __init__(self, device_type, store, rank, size, timeout):
        super().__init__(device_type, store, rank, size, timeout)
        self._store, self._connected = store, set()
        self.is_aborted, self.sums = False, 0
        HazardousGroup.made += (self,)

    def abort(self):
        self.is_aborted = True
        self._store.set("aborted", "yes")

    def connect(self, operation):
        if operation not in self._connected:
            self._connected.add(operation)
            self._store.add(operation, 1)
            while self._store.add(operation, 0) < self.size():
                time.sleep(0.01)

    def allreduce(self, tensors, options=None):
        self.connect("all_reduce")
        self.sums += 1
        if self.is_aborted:
            tensors[0].zero_()
        work = super().allreduce(tensors, options)
        if self.lag:
            time.sleep(self.lag)
            if self._store.check(["aborted"]):
                threading.Event().wait()
        return work

    def broadcast(self, tensors, options):
        self.connect("broadcast")
        return super().broadcast(tensors, options)

    def allgather(self, outputs, inputs, options=None):
        self.connect("all_gather")
        return super().allgather(outputs, inputs, options)

    def gather(self, outputs, inputs, options):
        self.connect("gather")
        return super().gather(outputs, inputs, options)
