"""Randomness as a function of the seed and the position in the run, so that a checkpoint needs no generator state."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


def reseed(*parts: int | str) -> None:
    """Seed the CPU's global generator and the current GPU's."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
