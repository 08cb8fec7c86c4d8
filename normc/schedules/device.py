"""The limits of the chips that plans are made for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from normc.errors import BadValue


def capability(chip: str) -> int:
    return int(chip[3:].removesuffix("a"))


@dataclass(frozen=True)
class Device:
    chip: str  # as in "sm_90" or "sm_100a"
    sms: int
    shared_per_sm: int  # bytes; a block may use all but the 1 KB that the driver keeps
    threads_per_sm: int
    l2_bytes: int
    bandwidth: int  # of its memory at the peak, in GB/s
    clock: int  # of its SMs at the peak, in MHz
    max_cluster: int = 1
    max_threads: int = 1024  # in a block
    held_words: int = 64  # the registers of one thread that data may wait in
    checks_spills: bool = True  # planning builds each kernel with NVRTC, to see that it has none

    @property
    def capability(self) -> int:
        return capability(self.chip)

    @property
    def shared_per_block(self) -> int:
        return self.shared_per_sm - 1024


_KB, _MB = 1 << 10, 1 << 20

# The best-known card of each chip. A GPU that is present reports its own figures.
CHIPS = {
    d.chip: d
    for d in (
        Device("sm_75", 40, 64 * _KB, 1024, 4 * _MB, 320, 1590),
        Device("sm_80", 108, 164 * _KB, 2048, 40 * _MB, 2039, 1410),
        Device("sm_86", 82, 100 * _KB, 1536, 6 * _MB, 936, 1695),
        Device("sm_87", 16, 164 * _KB, 1536, 4 * _MB, 205, 1300),
        Device("sm_89", 128, 100 * _KB, 1536, 72 * _MB, 1008, 2520),
        Device("sm_90", 132, 228 * _KB, 2048, 50 * _MB, 3352, 1980, max_cluster=8),
        Device("sm_100", 148, 228 * _KB, 2048, 126 * _MB, 7700, 1965, max_cluster=8),
        Device("sm_103", 148, 228 * _KB, 2048, 126 * _MB, 7700, 2030, max_cluster=8),
        Device("sm_110", 20, 228 * _KB, 1536, 32 * _MB, 273, 1575, max_cluster=8),
        Device("sm_120", 170, 100 * _KB, 1536, 96 * _MB, 1792, 2410, max_cluster=8),
        Device("sm_121", 48, 100 * _KB, 1536, 24 * _MB, 273, 2420, max_cluster=8),
    )
}
# The suffix allows a chip's own instructions, such as Blackwell's conversions to 4 bits.
CHIPS |= {
    f"{name}a": replace(device, chip=f"{name}a")
    for name, device in CHIPS.items()
    if device.capability >= 90
}


def chip(name: str) -> Device:
    if name not in CHIPS:
        kind = "chip" if re.fullmatch(r"sm_\d+\w?", name) else "target"
        raise BadValue(f"target: got the unknown {kind} {name!r}; the chips are {', '.join(CHIPS)}")
    return CHIPS[name]
