"""Which CUDA cards the installed PyTorch can use."""

import logging
import re
import subprocess
from functools import cache

import torch

log = logging.getLogger("nas")


def card_count(device: str) -> int:
    """How many cards this `device` setting may use."""
    if device == "cpu" or not torch.cuda.is_available():
        return 0
    if device == "auto" and (problem := missing_code(0)):
        _warn_once(f"{problem} Until then, this runs on the CPU.")
        return 0
    return torch.cuda.device_count()


def missing_code(index: int) -> str | None:
    """What is wrong and what to install, if this PyTorch was not built for the card."""
    matches = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    built = [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]  # none under ROCm
    card = torch.cuda.get_device_capability(index)
    # Machine code serves later cards of its own generation. PTX serves all later ones.
    if not built or any(code <= card and (kind == "compute" or code[0] == card[0]) for kind, code in built):
        return None
    is_old = card < min(code for _, code in built)
    build = "CUDA 12.6 (cu126), which has code for older cards" if is_old else "a later CUDA"
    return (
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)}, whose compute "
        f"capability is {card[0]}.{card[1]}. Install torch and torchvision as built for {build}; "
        "https://pytorch.org/get-started/locally/ gives the command. Or name another card, as in device=cuda:1."
    )


@cache
def driver_version() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
