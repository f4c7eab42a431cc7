"""`nas.Supernet`: a family's supernet and its α as one ordinary module."""

import torch
from torch import Tensor, nn

from nas.config import Config
from nas.engine.guarded import GuardedEngine
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.library.backends import OnDemand, for_paths
from nas.library.network import network_on_kernels
from nas.ops.plan import Mixing
from nas.searching.methods.base import ABSENT
from nas.searching.oneshot.architecture import Architecture, grouped_softmax, op_scores
from nas.searching.oneshot.searcher import Progression
from nas.searching.oneshot.single_path import path_mixing
from nas.searching.pool import Pool
from nas.searching.search_space import SearchSpace
from nas.spaces.decisions import Pick
from nas.spaces.families import space_of
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.spaces.inheriting import inherit


class Supernet(nn.Module):
    """Images in, logits out, with every option weighted by softmax(α). `nas.build_supernet` makes one.

    `alpha` is (kinds of cell, decisions, options). `beta` weights the edges under `search.edge_normalization`, and is
    else None. `progress` is the share of the search that is done, for the schedules of `search.methods`.
    """

    progress: Tensor
    absent: Tensor  # the options that were pruned, and the places past the end of a short row

    def __init__(self, config: Config, progression: Progression | None = None) -> None:
        """`config` leaves nothing to the data."""
        super().__init__()
        if config.search.strategy == "single_path":  # as `PathSupernet` has it
            config = config.updated({"search.channel_divisor": 1, "search.edge_normalization": False})
        if not config.search.has_supernet:  # a stack's sizes would be open
            config = config.updated({"search.strategy": "gradient"})
        space_of(config).wants_search(only_searching=True)
        self.config, self.search_space = config, (search_space := SearchSpace(space_of(config)))
        self.decisions = search_space.decisions
        phase, pruned = progression or Progression.first(search_space)
        self.space = search_space.space_in(phase)
        self.network = self.space.supernet(self.decisions, search_space.has_extra_skip)
        self.engine = GuardedEngine.of(self.network, OnDemand("search", config))
        self.path_engine = GuardedEngine(self.engine.as_built, for_paths(config))

        self.register_buffer("progress", torch.zeros(()))
        first = Architecture(search_space.settings, self.decisions, self.progress)
        self.alpha = nn.Parameter(first.alpha.detach().clone())
        self.beta = None if first.beta is None else nn.Parameter(first.beta.detach().clone())
        absent = ~self.decisions.where(lambda option: True) | pruned
        self.register_buffer("absent", torch.from_numpy(absent), persistent=False)
        self.survivors = search_space.survivors(pruned) if phase else None

    def weight_parameters(self) -> list[nn.Parameter]:
        return list(self.network.parameters())

    def arch_parameters(self) -> list[nn.Parameter]:
        """α, and β if there is one."""
        return [self.alpha] if self.beta is None else [self.alpha, self.beta]

    def forward(self, images: Tensor, genotype: GenotypeSource | None = None) -> Tensor:
        """With a genotype, only its options run, each with a weight of 1."""
        if genotype is None:
            return self.network(images, self._mixture(), self.engine)
        return self.network(images, self.path(load_genotype(genotype)), self.path_engine)

    def subnetwork(self, genotype: GenotypeSource | None = None) -> nn.Module:
        """The genotype's network at the supernet's sizes, with copies of the shared weights. By default, that of α."""
        chosen = self.genotype() if genotype is None else load_genotype(genotype)
        shared = self.space.shared_weights(self.network, self._picks(chosen), self.decisions)
        network = network_on_kernels(self.config.updated(self.space.supernet_sizes()), chosen).to(self.alpha)
        inherit(network, shared, self.space)
        return network.train(self.training)

    def path(self, genotype: AnyGenotype) -> list[Mixing]:
        """What makes `network` run this genotype."""
        _, rows, columns = self.decisions.shape
        ones = self.alpha.new_ones(rows, columns + self.search_space.has_extra_skip)
        return path_mixing(self._picks(genotype), self.decisions, ones)

    def penalty(self) -> Tensor:
        """What `search.methods` add to the architecture's loss."""
        terms = (method.penalty(self._logits(), self.progress) for method in self.search_space.methods)
        return sum((term for term in terms if term is not None), self.alpha.new_zeros(()))

    def genotype(self) -> AnyGenotype:
        """The one that α and β now favour, within the config's limits."""
        return self.search_space.derive(op_scores(self._logits(), self.beta, self.decisions, self.search_space.methods))

    def _picks(self, genotype: AnyGenotype) -> list[Pick]:
        if (picks := Pool(self.search_space).picks(genotype)) is None:
            if genotype.family != self.space.family:
                reason = f"is of the family {genotype.family}, not {self.space.family}"
            elif others := sorted(genotype.ops - set(self.decisions.ops)):
                reason = f"has {', '.join(others)}, which search.space lacks"
            else:
                reason = "has other nodes, edges or places than the search could derive"
            raise InputError(f"The genotype is not in this supernet: it {reason}.")
        for kind, row, column in picks if self.survivors else ():
            if self.survivors and column not in self.survivors[kind][row]:
                op = self.decisions.options[row][column]
                raise InputError(f"The genotype is not in this supernet: it has {op} where the search has pruned that.")
        return picks

    def _logits(self) -> Tensor:
        return self.alpha.masked_fill(self.absent.clone(), ABSENT)  # DistributedDataParallel rewrites buffers

    def _mixture(self) -> list[Mixing]:
        ops = self.search_space.op_weights(self._logits(), self.progress)
        ops = self.search_space.with_extra_skip(ops, self.progress)
        nothing = [None] * len(ops)
        edges = nothing if self.beta is None else grouped_softmax(self.beta, self.decisions.edge_groups)
        return list(map(Mixing, ops, edges, self.survivors or nothing))
