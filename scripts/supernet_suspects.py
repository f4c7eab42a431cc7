"""Why does a small supernet choose badly? Each suspect is removed in turn, and the cell is retrained in full.

The cells are scored on training images that no search sees. Finished runs in the folder are reused.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import nas

# The plain search: the genotype of α after four epochs, with BN after the pools.
COMMON = ["data.validation_fraction=0.25", "train.test_every=null", "search.trials=0", "search.proxies=null"]
PLAIN = [*COMMON, "search.epochs=4", "search.pool_norm=true"]
SUSPECTS = {
    "plain": ["search.trials=2", "search.trial_epochs=1"],  # the second candidate is a draw near α
    "no_pool_bn": ["search.pool_norm=false"],
    "longer": ["search.epochs=12"],
    "random": ["search.strategy=random"],
}


def cells(seed: int, folder: Path) -> dict[str, str]:
    found = {}
    for name, changes in SUSPECTS.items():
        base = COMMON if name == "random" else PLAIN
        nas.search("quickstart", [*base, *changes, f"seed={seed}"], out=folder / f"search-{name}-{seed}")
        found[name] = nas.load_genotype(folder / f"search-{name}-{seed}").text
    lines = (folder / f"search-plain-{seed}" / "candidates.jsonl").read_text(encoding="utf-8").splitlines()
    return found | dict(zip(("plain", "no_argmax"), (json.loads(line)["text"] for line in lines), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("seeds", type=int, nargs="+")
    arguments = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {}
    for seed in arguments.seeds:
        for name, cell in cells(seed, arguments.out).items():
            result = nas.train(
                "quickstart", [*PLAIN, f"seed={seed}"], genotype=cell, out=arguments.out / f"{name}-{seed}"
            )
            results.setdefault(name, []).append(result | {"pools": cell.count("_pool_")})
    for name, runs in results.items():
        top1, pools, macs = ([run[key] for run in runs] for key in ("val_top1", "pools", "macs"))
        spread = f" ± {stdev(top1):.2f}" if len(top1) > 1 else ""
        print(f"{name:12}{fmean(top1):.2f}{spread}, {fmean(pools):.1f} pools, {fmean(macs):,.0f} MACs")


if __name__ == "__main__":
    main()
