import codecs
import re

import pytest
from support import ROOT

import nas
from nas.config import Key, dump_config, recipe_names, refused_changes
from nas.config.schema import MARKS

TEXT = (
    "extends: quickstart\n# α and β\nseed: '7'\nsearch:\n  arch_lr: 3e-4\n  epochs: \"010\"\ndata:\n  root: ~/images\n"
)


def load(tmp_path, content, *overrides):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return nas.load_config(path, overrides)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
    ],
)
def test_configs_as_editors_save_them(content, tmp_path):
    config = load(tmp_path, content)
    assert (config.seed, config.search.arch_lr, config.search.epochs, config.data.root) == (7, 3e-4, 10, "~/images")
    assert config.search.stem == "medium"  # inherited


def test_overrides_win_and_take_lists_and_paths(tmp_path):
    config = load(
        tmp_path, TEXT, "seed=1", "search.space=[none, sep_conv_3x3]", "data.root=a: #1", "data.image_size=[28,45]"
    )
    assert (config.seed, config.search.space, config.data.root) == (1, ("none", "sep_conv_3x3"), "a: #1")
    assert config.data.image_size == (28, 45)


def test_a_config_extends_a_file_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text("seed: 3\ntrain: {epochs: 9, lr: 0.5}")
    config = load(tmp_path, "extends: base.yaml\ntrain:\n  epochs: 4\nmodel:\n")
    assert (config.seed, config.train.epochs, config.train.lr) == (3, 4, 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\ntrain:\n  epocs: 3", "line 3: unknown key 'train.epocs'. Did you mean 'train.epochs'"),
        ("serach:\n  epochs: 3", "line 1: unknown key 'serach'. Did you mean 'search'"),
        ("epochs: 3", "'search.epochs' or 'train.epochs'"),
        ("train:\n  epochs: 3\n  epochs: 4", "line 3: duplicate key 'epochs', first given on line 2"),
        ("train:\n\tepochs: 3", "line 2: YAML allows no tab"),
        ("train:\n  epochs: many", "line 2: train.epochs is 'many'"),
        ("train:\n  epochs: 2.5", "train.epochs is 2.5"),
        ("train:\n  epochs: true", "train.epochs is True"),
        ("train:\n  lr: nan", "train.lr is 'nan'"),
        ("train:\n  lr: 1e999", "finite"),
        ("train: 3", "'train' is a section"),
        ("search: {channels: 9, channel_divisor: 4}", "must divide channels"),
        ("search: {epochs: 5, warmup_epochs: 5}", "Lower search.warmup_epochs"),
        ("search: {weight_fraction: 0.8}", "more than 1"),
        ("search: {engine: fast}", "'fused' or 'plain'"),
        ("model: {cells: 2}", "model.cells is 2"),
        ("device: gpu", "cuda:N"),
        ("version: 4", "Upgrade nas"),
        ("extends: quikstart", "Did you mean 'quickstart'"),
        ("extends: mine.yaml", "mine.yaml"),
        ("- 1", "holds no settings"),
        ("", "holds no settings"),
        ("seed: !!python/object/apply:os.getpid []", "tags"),
        (b"\xff\x00\x81", "not UTF-8"),
        ("search: {nodes: 33}", "search.nodes is 33"),
        ("model: {cells: 1001}", "model.cells is 1001"),
        ("data: {image_size: 5000}", "4096"),
        ("seed: " + "[" * 5000, "nested deeper"),
        ("seed: &a [*a]", "nested deeper"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)), "more values"),
        ("#" * (2**20 + 1), "larger than the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_configs_are_refused_with_the_place(content, message, tmp_path):
    with pytest.raises(nas.InputError, match=re.escape(message)) as error:
        load(tmp_path, content)
    assert "mine.yaml" in str(error.value)


@pytest.mark.parametrize("name", recipe_names())
def test_a_resolved_config_reads_back_the_same(name, tmp_path):
    config = nas.load_config(name, {"data.root": "1e3", "search.methods": {"hessian": {"factor": 1e-7}}})
    assert load(tmp_path, dump_config(config)) == config


def test_the_docs_list_every_key_with_its_default_and_meaning():
    from config_reference import reference_tables

    assert reference_tables() in (ROOT / "docs" / "config.md").read_text(), "run: python tests/config_reference.py"
    assert all(f"| `{key}` |" in reference_tables() for key in nas.Config().flat())


def test_every_key_says_what_it_affects():
    assert MARKS.keys() == nas.Config().flat().keys()
    assert all(marks & (Key.SEARCH | Key.TRAIN | Key.STUDY | Key.FREE | Key.ROUNDING) for marks in MARKS.values())


@pytest.mark.parametrize(
    ("change", "fixed_by"),
    [
        ("seed=1", {"search", "trials", "train", "study"}),
        ("search.lr=0.5", {"search", "study"}),
        ("model.circular_layout=radial", {"search", "trials", "train", "study"}),
        ("model.channels=4", {"trials", "train", "study"}),
        ("train.average_decay=0.5", {"train", "study"}),
        ("study.searches=1", {"study"}),
        ("study.searches=9", set()),
        ("train.accumulation=2", set()),
        ("runtime.workers=1", set()),
    ],
)
def test_what_may_change_follows_from_the_marks(change, fixed_by):
    before, after = nas.load_config("quickstart"), nas.load_config("quickstart", change)
    assert {
        stage for stage in ("search", "trials", "train", "study") if refused_changes(before, after, [stage])
    } == fixed_by
