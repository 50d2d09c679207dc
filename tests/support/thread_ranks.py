"""Process groups whose members are threads, for tests that cannot wait for processes to start."""

from threading import Barrier

import torch


class _ThreadRank:
    def __init__(self, rank, values, barrier):
        self.rank, self.size = rank, len(values)
        self._values, self._barrier = values, barrier

    def all_gather_object(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values

    def broadcast_object(self, value, is_command=False):
        return self.all_gather_object(value)[0]

    def all_gather(self, tensor):
        return self.all_gather_object(tensor.clone())

    def all_reduce(self, tensor):
        return tensor.copy_(torch.stack(self.all_gather(tensor)).sum(0))


def thread_ranks(size):
    values, barrier = [None] * size, Barrier(size, timeout=60)
    return [_ThreadRank(rank, values, barrier) for rank in range(size)]
