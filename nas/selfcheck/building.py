"""Compiling every Triton kernel that some jobs need, for a card that need not be here.

It runs as a process of its own, since Triton cannot compile in one that has its interpreter on.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from nas.common.plugins import load_plugins
from nas.engine.backends import CUBLAS
from nas.engine.backends.triton import has_wide_products
from nas.errors import RunError
from nas.jobs import Job
from nas.runtime.processes import child_environment, python_module
from nas.selfcheck.rehearsal import rehearsal


def build_kernels(jobs: Sequence[Job], capability: int, precision: str) -> list[dict[str, Any]]:
    request = {"jobs": [job.to_dict() for job in jobs], "capability": capability, "precision": precision}
    environment = child_environment() | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        python_module(__name__), input=json.dumps(request), env=environment, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise RunError(f"The kernels did not compile for sm_{capability}. The error is above.")
    return json.loads(done.stdout.splitlines()[-1])


def needed_variants(jobs: Sequence[Job], capability: int, precision: torch.dtype) -> list[Any]:
    """Those of the run, and of its self-check, which also takes each pass in float32."""
    from nas.engine.backends.triton.compiling import Variant
    from nas.engine.backends.triton.launching import listening

    variants = set()
    with listening(lambda launch, arguments: variants.add(Variant.of(launch, arguments))):
        for job in jobs:
            backends = ["triton", *[CUBLAS] * any(map(has_wide_products, job.plans))]
            for backend, dtype in product(
                backends, {torch.float32, torch.float32 if job.stage == "score" else precision}
            ):
                with rehearsal(job, backend, capability, dtype) as workload:
                    for half in workload.halves:
                        half()
    return sorted(variants, key=lambda variant: variant.name)


def _serve() -> None:
    request = json.load(sys.stdin)
    jobs, capability = [Job.from_dict(job) for job in request["jobs"]], request["capability"]
    load_plugins(jobs[0].config.plugins)
    variants = needed_variants(jobs, capability, getattr(torch, request["precision"]))
    print(json.dumps([variant.needs(capability) for variant in variants]))


if __name__ == "__main__":
    _serve()
