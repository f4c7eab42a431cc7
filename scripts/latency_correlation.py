"""How well a search predicts latency: random networks of its space, predicted from their ops and then timed whole."""

import argparse

import numpy as np
from scipy.stats import spearmanr

from nas.experiment.settings import prepare_config, with_data_facts
from nas.searching.latency.prediction import whole
from nas.searching.latency.table import NETWORK_SECONDS
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of

NO_BOUND = "search.max_latency_ms=100000"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a recipe or a YAML file")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as search.latency_runtime=onnxruntime")
    parser.add_argument("--networks", type=int, default=50, help="how many to draw")
    arguments = parser.parse_intermixed_args()
    config = with_data_facts(prepare_config(arguments.config, [*arguments.settings, NO_BOUND], searching=True))
    search_space = SearchSpace(space := space_of(config))
    drawn = [search_space.random_genotype(config.seed + number) for number in range(arguments.networks)]
    predicted = np.array([search_space.predicted_ms(genotype) for genotype in drawn])
    timed = np.array(search_space.timings.of([whole(space, genotype) for genotype in drawn], NETWORK_SECONDS))
    macs = [space.cost(genotype).macs for genotype in drawn]
    print(f"timed: {timed.min():.3f} to {timed.max():.3f} ms")
    print(f"Spearman of the prediction: {spearmanr(predicted, timed).statistic:.3f}")
    print(f"Spearman of MACs: {spearmanr(macs, timed).statistic:.3f}")
    print(f"mean error: {np.mean(abs(predicted / timed - 1)):.1%}")


if __name__ == "__main__":
    main()
