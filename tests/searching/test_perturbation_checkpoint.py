"""An interrupted `nas derive --perturb`."""

import errno

import numpy as np
import pytest
from support import TINY

import nas
from nas.searching.oneshot import perturbation_checkpoint
from nas.searching.oneshot.perturbation import PerturbedSearcher
from nas.searching.search_space import SearchSpace

STEPS = 2 * 6  # in each of five edges' rounds, and one node's


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(perturbation_checkpoint, "cache_folder", lambda: tmp_path / "cache")
    small = "data.limit=20", "data.image_size=8", "search.space=[none, skip_connect, dil_conv_3x3]", "search.epochs=1"
    nas.search("quickstart", [*TINY, *small, "search.methods=[smooth_darts]"], out=tmp_path / "run")
    return tmp_path / "run"


def derive(run, *overrides, stop_after=None, tuning_epochs=1):
    """The steps that it took, and if it ended, its scores and weights."""
    steps, scores = [], []

    def step(searcher, *arguments, step=PerturbedSearcher.step):
        if len(steps) == stop_after:
            raise KeyboardInterrupt
        steps.append(searcher)
        return step(searcher, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PerturbedSearcher, "step", step)
        patch.setattr(
            SearchSpace, "derive", lambda own, x, derive=SearchSpace.derive: scores.append(x) or derive(own, x)
        )
        try:
            nas.derive(run, overrides, perturb=True, tuning_epochs=tuning_epochs)
        except KeyboardInterrupt:
            return len(steps), None
    return len(steps), np.concatenate([scores[-1].flatten(), steps[-1].weights.values])


def kept(folder):
    return list(folder.rglob("perturbation-*"))


def test_it_continues_to_the_same_bits(run):
    steps, whole = derive(run)
    assert steps == STEPS
    assert derive(run, stop_after=3) == derive(run, stop_after=3) == (3, None)
    assert len(kept(run)) == 1
    steps, continued = derive(run, "runtime.workers=0")
    assert steps == STEPS - 4  # each stop lost half an epoch
    assert np.array_equal(continued, whole)
    assert not kept(run)


def test_a_changed_setting_or_a_damaged_file_starts_afresh(run):
    derive(run, stop_after=STEPS - 1)
    (path,) = kept(run)
    for overrides, epochs in ((["search.max_macs=1e6"], 1), (["search.accumulation=2"], 1), ([], 2)):
        assert derive(run, *overrides, tuning_epochs=epochs, stop_after=3) == (3, None)
    assert len(kept(run)) == 4
    path.write_bytes(path.read_bytes()[:100])
    assert derive(run, stop_after=3) == (3, None)


@pytest.mark.parametrize(("read_only", "steps_left"), [("run", 2), ("", STEPS)])
def test_a_read_only_run_is_kept_in_the_cache_or_not_at_all(read_only, steps_left, run, monkeypatch, caplog):
    def write(path, *arguments, write=perturbation_checkpoint.write_checkpoint):
        if path.is_relative_to(run.parent / read_only):  # permissions would not stop root
            raise OSError(errno.EROFS, "Read-only file system")
        write(path, *arguments)

    monkeypatch.setattr(perturbation_checkpoint, "write_checkpoint", write)
    derive(run, stop_after=STEPS - 1)
    assert "Read-only file system" in caplog.text
    assert derive(run)[0] == steps_left
    assert not kept(run.parent)
