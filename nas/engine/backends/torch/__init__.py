"""Cells in channels-last PyTorch operators. It runs anywhere, so every fallback ends here."""

import torch

from nas.engine.backends.torch.banks import BankedCell
from nas.engine.backends.torch.modules import ModuleCell
from nas.ops.plan import Plan


def runner(plan: Plan) -> BankedCell | ModuleCell:
    return BankedCell(plan) if plan.is_dense else ModuleCell(plan)


def obstacle(device: torch.device, precision: torch.dtype) -> str | None:
    return None
