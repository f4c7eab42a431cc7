"""How well each proxy ranks NAS-Bench-201's cells: its correlations with their test accuracy on CIFAR-10."""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau, spearmanr

import nas
from nas.common.seeds import derive_seed, permutation
from nas.searching.proxies import BUILT_IN, rank_ensemble

RECIPE = "nb201_cifar10"
ENSEMBLE = ("nwot", "synflow", "jacov")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with the columns arch and cifar10_test")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as data.root=PATH or seed=1")
    parser.add_argument("--cells", type=int, default=200, help="how many to draw")
    arguments = parser.parse_intermixed_args()
    config = nas.load_config(RECIPE, arguments.settings)
    rows = list(csv.DictReader(arguments.table.read_text(encoding="utf-8").splitlines()))
    if not rows or not {"arch", "cifar10_test"} <= rows[0].keys():
        parser.error(f"{arguments.table} needs rows with the columns arch and cifar10_test.")
    drawn = [rows[row] for row in permutation(derive_seed(config.seed, "cells"), len(rows))[: arguments.cells]]
    cells, accuracies = [row["arch"] for row in drawn], [float(row["cifar10_test"]) for row in drawn]
    scores: dict[str, np.ndarray] = {}
    seconds: dict[str, float] = {}

    def report(name: str) -> None:
        spearman, kendall = (measure(scores[name], accuracies).statistic for measure in (spearmanr, kendalltau))
        print(f"{name:10}{spearman:10.3f}{kendall:10.3f}{seconds[name]:20.2f}", flush=True)

    print(f"{'proxy':10}{'Spearman':>10}{'Kendall':>10}{'CPU seconds a cell':>20}", flush=True)
    for name in config.search.proxies or BUILT_IN:
        start = time.process_time()
        scored = nas.score(RECIPE, [*arguments.settings, f"search.proxies={name}"], genotypes=cells)
        seconds[name] = (time.process_time() - start) / len(cells)
        scores[name] = np.array([-np.inf if row[name] is None else row[name] for row in scored])
        report(name)
        if name in ENSEMBLE and scores.keys() >= set(ENSEMBLE):
            scores["ensemble"] = rank_ensemble(np.column_stack([scores[member] for member in ENSEMBLE]))
            seconds["ensemble"] = sum(seconds[member] for member in ENSEMBLE)
            report("ensemble")


if __name__ == "__main__":
    main()
