"""Which column of the table of rates and latencies stands for a GPU that is here."""

from __future__ import annotations

from dataclasses import replace

from tilegen.hardware.machine import MACHINES, Machine, usual_machine
from tilegen.runtime.cuda.driver import Gpu


def machine_of(gpu: Gpu) -> Machine:
    """The card that the GPU's name holds, else its generation's usual one, with its own size.

    Cards of one name differ in their multiprocessors: an H100 has 132 on SXM and 114 on PCIe.
    """
    alike = (each for each in MACHINES.values() if each.capability == gpu.capability)
    named = next((each for each in alike if each.name in str(gpu)), None)
    return replace(named or usual_machine(gpu.capability), multiprocessors=gpu.sms)
