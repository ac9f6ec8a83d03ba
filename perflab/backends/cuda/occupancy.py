"""How many blocks of a kernel fit on one multiprocessor, and what stops there being more."""

from typing import NamedTuple

from perflab.core.layout import ceil_divide, round_up

WARP = 32
REGISTERS, PARTITIONS, REGISTER_UNIT = 65536, 4, 256


class Architecture(NamedTuple):
    """The limits of one multiprocessor, from NVIDIA's programming guide and its header arch_traits.h."""

    threads: int
    blocks: int
    shared_kib: int
    reserved_shared_bytes: int = 1024
    shared_unit: int = 128


ARCHITECTURES = {
    "sm_70": Architecture(2048, 32, 96, 0, 256),
    "sm_75": Architecture(1024, 16, 64, 0, 256),
    "sm_80": Architecture(2048, 32, 164),
    "sm_86": Architecture(1536, 16, 100),
    "sm_87": Architecture(1536, 16, 164),
    "sm_88": Architecture(1536, 16, 100),
    "sm_89": Architecture(1536, 24, 100),
    "sm_90": Architecture(2048, 32, 228),
    "sm_100": Architecture(2048, 32, 228),
    "sm_103": Architecture(2048, 32, 228),
    "sm_110": Architecture(1536, 24, 228),
    "sm_120": Architecture(1536, 24, 100),
    "sm_121": Architecture(1536, 24, 100),
}


class Occupancy(NamedTuple):
    """`share` is of the multiprocessor's warps, from 0 to 1. `limits` names each resource that allows no more."""

    blocks: int
    share: float
    limits: tuple[str, ...]


def plain_architecture(name: str) -> str:
    """sm_90a and sm_100f add instructions to sm_90 and sm_100, and have the same limits."""
    return name[:-1] if name.endswith(("a", "f")) else name


def capability(architecture: str) -> int:
    return int(plain_architecture(architecture).removeprefix("sm_"))


def most_shared_bytes(architecture: str) -> int:
    """For one block, if its launch opts in to more than 48 KiB."""
    limits = ARCHITECTURES[plain_architecture(architecture)]
    return (limits.shared_kib << 10) - limits.reserved_shared_bytes


def occupancy(architecture: str, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    limits, warps = ARCHITECTURES[plain_architecture(architecture)], ceil_divide(threads, WARP)
    # A warp takes its registers, in whole units, from just one partition. Plain division would overcount.
    warps_by_registers = REGISTERS // PARTITIONS // round_up(max(registers, 1) * WARP, REGISTER_UNIT) * PARTITIONS
    shared = round_up(shared_bytes + limits.reserved_shared_bytes, limits.shared_unit)
    allowed = {
        "registers": warps_by_registers // warps,
        "shared memory": (limits.shared_kib << 10) // max(shared, 1),
        "threads": limits.threads // WARP // warps,
        "blocks": limits.blocks,
    }
    blocks = min(allowed.values())
    share = blocks * warps * WARP / limits.threads
    return Occupancy(blocks, share, tuple(name for name, most in allowed.items() if most == blocks))
