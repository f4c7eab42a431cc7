"""DARTS-PT (Wang et al., 2021): keep what the trained supernet misses most when it is taken away."""

from collections.abc import Callable
from contextlib import closing
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nas.common.progress import progress_bar
from nas.common.seeds import derive_seed, permutation
from nas.data.batches import Batch, Stream
from nas.ops.plan import Mixing
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.searching.methods.base import ABSENT
from nas.searching.oneshot.perturbation_checkpoint import PerturbationCheckpoint
from nas.searching.oneshot.searcher import Progression, Searcher
from nas.searching.search_space import SearchSpace

TUNING_RATE = 0.0025


class PerturbedSearcher(Searcher):
    """A supernet whose ops and edges can be switched off, and whose decided edges keep one op."""

    def __init__(
        self, search_space: SearchSpace, seed: int, compute: Compute, progression: Progression | None = None
    ) -> None:
        super().__init__(search_space, seed, compute, progression=progression)
        self.takes_paths = False  # a decided edge's op need not be the one that was drawn
        self.drop_path = 0  # it would blur the damage that is measured
        self.seed = derive_seed(seed, "perturbation")
        self.op_mask = torch.ones_like(self.architecture.alpha)
        self.edge_mask = torch.ones_like(self.op_mask[..., 0])
        self.decided = torch.zeros_like(self.op_mask[..., :1], dtype=torch.bool)

    def mixing(self) -> list[Mixing]:
        cells, count = [], self.decisions.shape[2]
        for kind, (ops, edges, running, _) in enumerate(super().mixing()):
            learnt = torch.where(self.decided[kind], 1, ops[:, :count]) * self.op_mask[kind]
            kept = self.edge_mask[kind] * (1 if edges is None else edges)
            cells.append(Mixing(torch.cat([learnt, ops[:, count:]], dim=1), kept, running))
        return cells

    @torch.no_grad()
    def damage_without(self, mask: Tensor, place: tuple[int, ...], batches: list[Batch]) -> tuple[int, float]:
        """The wrong answers with one entry of a mask zeroed, and the loss, which breaks ties."""
        mask[place], wrong, loss = 0, 0, 0.0
        for piece in (piece for batch in batches for piece in batch.pieces):
            seed_generators(piece.seed, self.compute.device)
            logits = self.loss(self.engine, piece.images, piece.labels)[1]
            wrong += int((logits.argmax(dim=1) != piece.labels).sum())
            loss += float(F.cross_entropy(logits, piece.labels, reduction="sum"))
        mask[place] = 1
        return wrong, loss


def perturbation_scores(
    searcher: PerturbedSearcher,
    training: Stream,
    held_out: Stream,
    tuning_epochs: int,
    checkpoint: PerturbationCheckpoint,
) -> np.ndarray:
    """Scores under which the usual rule gives the cell that perturbation chose, and a cap its next choices."""
    decisions = searcher.decisions
    kinds, edges, _ = decisions.shape
    contests = [rows.tolist() for rows in decisions.contests if len(rows) > decisions.winners]
    batches = list(held_out.batches(0, held_out.steps_per_pass))
    present = (searcher.architecture.logits() > ABSENT).cpu().numpy()
    scores = np.zeros(searcher.op_mask.shape)

    def decide_op(kind: int, edge: int) -> None:
        candidates = np.flatnonzero(decisions.keepable[edge] & present[kind, edge]).tolist()
        ranked = sorted(candidates, key=lambda op: searcher.damage_without(searcher.op_mask, (kind, edge, op), batches))
        scores[kind, edge, ranked] = np.arange(1, len(ranked) + 1) / len(ranked)
        searcher.op_mask[kind, edge] = 0
        searcher.op_mask[kind, edge, ranked[-1]] = 1
        searcher.decided[kind, edge] = True

    def decide_inputs(kind: int, contest: int) -> None:
        inputs = list(contests[contest])
        while len(inputs) > decisions.winners:
            least_missed = min(
                inputs, key=lambda edge: searcher.damage_without(searcher.edge_mask, (kind, edge), batches)
            )
            searcher.edge_mask[kind, least_missed] = 0
            inputs.remove(least_missed)

    passes: list[tuple[Callable[[int, int], None], int]] = [(decide_op, edges), (decide_inputs, len(contests))]
    rounds: list[tuple[Callable[[int, int], None], tuple]] = []
    for decide, count in passes:
        orders = [permutation(derive_seed(searcher.seed, kind, count), count) for kind in range(kinds)]
        rounds += [(decide, places) for places in zip(*orders, strict=True)]

    # A round is its decisions and then its epochs, and each of these parts ends in a checkpoint.
    parts = [part for decision in rounds for part in (decision, *[None] * tuning_epochs)]
    masks = {"op_mask": searcher.op_mask, "edge_mask": searcher.edge_mask, "decided": searcher.decided}
    state = searcher.state() | masks | {"scores": torch.from_numpy(scores)}
    done = checkpoint.resume(state)
    first_step, last_step = (so_far.count(None) * training.steps_per_pass for so_far in (parts[:done], parts))
    with (
        closing(training.batches(first_step, last_step)) as training_batches,
        closing(held_out.batches(first_step, last_step)) as held_out_batches,
        progress_bar("perturbation", len(parts), done) as advance,
    ):
        tuning = enumerate(zip(training_batches, held_out_batches, strict=True), first_step)
        for number, part in enumerate(parts[done:], done + 1):
            if part:
                decide, places = part
                for kind, place in enumerate(places):
                    decide(kind, int(place))
            else:
                for step, (batch, held_out_batch) in islice(tuning, training.steps_per_pass):
                    searcher.step_number = step
                    searcher.step(batch, held_out_batch, TUNING_RATE)
            checkpoint.save(state, number)
            advance(1)
    checkpoint.remove()
    return (scores + searcher.edge_mask.cpu().numpy()[..., None]) * present
