"""Random numbers for an exported model, independent of those of every other model."""

import hashlib

import torch
from torch import Tensor, nn

WORD = 2**32
LEVELS = 2**23  # float32 holds the middle of each exactly, so no number is 0 or 1


class Noise(nn.Module):
    """Uniform in (0, 1).

    onnxruntime starts the RandomUniform of every session in a process from one seed, so agents
    would sample alike. Only Dropout has a stream that they share, and its mask scrambles each
    call's numbers. `identity` keeps agents apart where they share none, as in seeded processes.
    """

    salt: Tensor

    def __init__(self, identity: bytes) -> None:
        super().__init__()
        salt = int.from_bytes(hashlib.sha256(identity).digest()[:4])
        self.register_buffer("salt", torch.tensor([salt]))

    def forward(self, like: Tensor) -> Tensor:
        _, bits = torch.native_dropout(torch.ones(32), 0.5, True)
        call = (bits.long() * torch.tensor([2**place for place in range(32)])).sum()
        key = _scramble(_scramble(self.salt) ^ call)
        x = _scramble((torch.rand_like(like) * LEVELS).long() ^ key)
        return ((x % LEVELS).float() + 0.5) / LEVELS


def _scramble(x: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit words, whose products fit in an int64."""
    for _ in range(2):
        x = (x ^ (x // 2**16)) * 0x45D9F3B % WORD
    return x ^ (x // 2**16)
