"""Distributed training: collectives and data parallelism over MPI and NCCL."""

from snuggrad.distributed.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from snuggrad.distributed.data_parallel import DataParallel
from snuggrad.distributed.world import barrier, init, rank, save, size

__all__ = [
    "DataParallel",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "init",
    "rank",
    "reduce_scatter",
    "save",
    "size",
]
