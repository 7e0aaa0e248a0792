"""Makes every race of an offloading program show: transfers are late, and dead memory is junk."""

import random
import time

import numpy as np

from snuggrad.core import tiers
from snuggrad.engine.swapping import SwappingBinding
from snuggrad.runtime.allocator import Block

MAX_DELAY = 2e-3


def _junk(nbytes):
    return np.full(nbytes, 0xFF, np.uint8)  # NaN in every float dtype


class _Late:
    """An extent that spoils what a fetch is about to fill, and what a store has finished with."""

    def __init__(self, extent, log, is_last_use=True):
        self.extent, self.log, self.is_last_use = extent, log, is_last_use

    def __getattr__(self, name):
        return getattr(self.extent, name)

    def fetch(self, start, device, block):
        device.copy_aside(block, _junk(block.nbytes), is_upload=True)
        self._delay("fetch")
        self.extent.fetch(start, device, block)

    def store(self, start, device, block):
        self.extent.write(start, _junk(block.nbytes))
        self._delay("store")
        self.extent.store(start, device, block)
        if self.is_last_use:
            device.copy_aside(block, _junk(block.nbytes), is_upload=True)

    def _delay(self, kind):
        self.log.append(kind)
        time.sleep(MAX_DELAY * random.Random(len(self.log)).random() ** 4)


def make_hostile(monkeypatch, least_bytes=16):
    """Even tiny values are offloaded from now on. Gives a log of the transfers."""
    log, guarded = [], SwappingBinding._guarded

    def poisoned(self, stages, extents, *others):
        for arena in self.device.arenas(self.program.arenas) if self.program.arenas else ():
            self.device.copy_in(Block(arena.handle, arena.nbytes), _junk(arena.nbytes))
        for tier, spill in self._call.spills.items():
            spill.write(0, _junk(spill.nbytes))
            if not isinstance(spill, _Late):  # what is sent to the host may still be in use
                self._call.spills[tier] = _Late(spill, log, is_last_use=not self._launchers)
        return guarded(self, stages, {x: _Late(y, log) for x, y in extents.items()}, *others)

    monkeypatch.setattr(tiers, "MIN_OFFLOADED_BYTES", least_bytes)
    monkeypatch.setattr(SwappingBinding, "_guarded", poisoned)
    return log
