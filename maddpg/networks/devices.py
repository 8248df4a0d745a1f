"""Choosing where the networks run, and how much room there is."""

import torch

from maddpg.core import memory
from maddpg.core.errors import MaddpgError
from maddpg.networks.network import CPU

# In multiplications an update. Below it, launching a GPU's kernels takes longer than one core
# needs for the work: see "On a GPU" in docs/benchmarks.md.
GPU_WORK = 5e7


def choose_device(name: str, work: float) -> tuple[torch.device, str]:
    """The device for `device=name`, and the reason."""
    if name == "cpu":
        return CPU, "as asked"
    if name != "auto":
        device, count = torch.device(name), torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise MaddpgError(
                f"device={name}, but torch sees {count} GPUs. Use device=cpu or auto."
            )
        if problem := _try(device):
            raise MaddpgError(f"device={name}, but {problem}. Use device=cpu or auto.")
        return device, "as asked"
    if not torch.cuda.is_available():
        return CPU, "torch sees no GPU"
    if work < GPU_WORK:
        return CPU, "updates this small gain nothing from the GPU; device=cuda insists"
    problem = _try(torch.device("cuda"))
    return (CPU, problem) if problem else (torch.device("cuda"), "the updates are large")


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return memory.available()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _try(device: torch.device) -> str | None:
    """torch reports a card that is too old or too new for its build as available."""
    try:
        x = torch.ones(2, 2, device=device)
        (x @ x).relu().sum().item()
    except (RuntimeError, AssertionError) as error:
        return f"the GPU cannot run this torch ({str(error).splitlines()[0]})"
    return None
