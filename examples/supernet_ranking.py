"""Does a supernet rank networks as training them does? Arguments are a folder and settings:

python supernet_ranking.py runs/ranking search.strategy=gradient
"""

import json
import sys
from pathlib import Path

from scipy.stats import kendalltau

import nas


def correlation(out, settings=(), networks=20):
    shared = ["search.strategy=single_path", "search.epochs=30", "search.trials=0", "search.proxies=[]", *settings]
    nas.search("quickstart", [*shared, "search.shortlist=1"], out=out / "supernet")
    # A search's own candidates are those that its supernet likes, so these are drawn evenly, and all trained alike.
    evenly = ["search.strategy=random", f"search.trials={networks}", "search.halving=1"]
    nas.search(out / "supernet" / "config.yaml", evenly, out=out / "trials")
    trials = [json.loads(line) for line in (out / "trials" / "candidates.jsonl").read_text().splitlines()]
    scores = nas.score(out / "supernet", genotypes=[trial["text"] for trial in trials])
    return kendalltau([row["supernet"] for row in scores], [trial["score"] for trial in trials])


if __name__ == "__main__":
    tau, p = correlation(Path(sys.argv[1]), sys.argv[2:])
    print(f"Kendall's τ is {tau:.2f}, with p = {p:.2g}")
