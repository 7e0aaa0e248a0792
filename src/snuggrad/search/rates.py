"""The rates of a device that is present."""

from __future__ import annotations

from pathlib import Path

from snuggrad.core.rates import Rates, nominal_rates
from snuggrad.runtime.device import Device


def rates_of(device: Device, folder: Path | None = None) -> Rates:
    """The disk's rates are those of `folder`."""
    return nominal_rates(device.target)
