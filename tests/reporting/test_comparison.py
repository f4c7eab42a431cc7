"""The table and the figures of any set of runs. The runs' files are written here, so that their scores are known."""

import csv
import json
import os
import re
import shutil

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy.stats import ttest_ind
from support import ROOT, TINY, resolved, run_process

import nas
from nas.reporting.comparison import compare
from nas.reporting.figures import figure_files, write_figure
from nas.reporting.labels import abridged
from nas.reporting.page import charts_of
from nas.store.run_folder import RunFolder

AWKWARD = "=a_b 5% & $x^$ | *c* _d_ [e](f) <i> \\g {h} #~ α--`"


def make_run(path, seed, top1, *settings, genotype=None, state="finished", **result):
    folder = RunFolder(path)
    folder.write_config(resolved("quickstart", *TINY, f"seed={seed}", *settings), has_genotype=True)
    nas.load_genotype(genotype or ["darts_v1", "darts_v2"][seed % 2]).save(folder.genotype_file)
    lines = [{"version": 1, "stage": "train", "epoch": epoch, "loss": seed + epoch} for epoch in range(2)]
    folder.write_metrics("train", lines[: {"finished": 2, "searched": 0}.get(state, 1)])
    result = (
        {"parameters": 1000 + seed, "macs": 2_000_000} | ({} if genotype else {"search_seconds": 10 + seed}) | result
    )
    folder.write("result.json", result | ({"top1": top1, "train_seconds": 5} if state == "finished" else {}))
    if state == "diverged":
        folder.write("diverged.json", {"message": "NaN"})
    return path


def make_runs(root, name, scores, *settings, **options):
    return [make_run(root / f"{name}-{seed}", seed, top1, *settings, **options) for seed, top1 in enumerate(scores)]


@pytest.fixture
def rows(cli, tmp_path):
    return lambda *runs: json.loads(cli("report", *runs, "--json", "--out", tmp_path / "table.md").out)["rows"]


def test_runs_are_grouped_over_seeds_and_tested_against_the_first(rows, tmp_path):
    first, second = [70, 71.5, 69], [74, 73, 77.5]
    runs = make_runs(tmp_path, "plain", first) + make_runs(tmp_path, "mine", second, "search.methods=[gdas]")
    plain, mine = rows(*runs[::2], *runs[1::2], runs[0])
    assert (plain["settings"], mine["settings"]) == ({"search.methods": {}}, {"search.methods": {"gdas": {}}})
    assert sorted(mine["seeds"]) == sorted(plain["seeds"]) == [0, 1, 2]
    assert (mine["top1"], mine["top1_std"]) == pytest.approx((np.mean(second), np.std(second, ddof=1)))
    assert mine["p_value"] == pytest.approx(ttest_ind(first, second, equal_var=False).pvalue)
    assert (plain["p_value"], mine["parameters"], mine["search_seconds"]) == (None, 1001, 11)
    lines = [re.split(r" *\| *", line)[1:6] for line in (tmp_path / "table.md").read_text().splitlines()]
    assert lines[0] == ["run", "search.methods", "seeds", "top-1 (%)", "p"]
    assert lines[2] == ["plain-{0,2,1}", "none", "3", "70.17 ± 1.26", "ref."]
    assert lines[3] == ["mine-{1,0,2}", "gdas", "3", "74.83 ± 2.36", f"{mine['p_value']:.3f}"]


def test_a_diverged_run_counts_at_chance_and_an_unfinished_one_is_named(cli, rows, tmp_path):
    runs = make_runs(tmp_path, "a", [70, 73])
    runs += [
        make_run(tmp_path / own, seed, 99, state=own) for seed, own in enumerate(["diverged", "paused", "searched"], 2)
    ]
    runs += make_runs(tmp_path, "hopeless", [0, 0], "train.lr=9", state="diverged")
    some, hopeless = rows(*runs)
    assert (some["top1"], some["count"], some["diverged"], some["unfinished"]) == (51, 3, 1, 2)
    assert (some["parameters"], hopeless["top1"], hopeless["diverged"]) == (1000, None, 2)
    for name in ("t.md", "t.tex", "t.html"):
        assert "paused is unfinished" in cli("report", *runs, "--out", tmp_path / name).err
        text = (tmp_path / name).read_text().replace(r"$^\dagger$", "†").replace(r"$\pm$", "±")
        assert all(part in text for part in ("3 of 5 (1 diverged)", "51.00 ± 35.54†", "† searched is unfinished"))


def test_only_like_is_averaged_or_tested_with_like(rows, tmp_path):
    runs = [
        *make_runs(tmp_path, "v1", [70, 71], "search.epochs=9", genotype="darts_v1"),
        *make_runs(tmp_path, "v2", [72, 74], genotype="darts_v2"),
        *make_runs(tmp_path, "again", [72], "device=cuda", genotype="darts_v2"),
        *make_runs(tmp_path, "cifar", [50, 51], "data.name=cifar10", genotype="darts_v2"),
    ]
    found = rows(*runs)
    assert [row["settings"] for row in found] == [
        {"data.name": "fashion_mnist", "genotype": "darts_v1"},
        *[{"data.name": "fashion_mnist", "genotype": "darts_v2"}] * 2,
        {"data.name": "cifar10", "genotype": "darts_v2"},
    ]
    assert [(row["count"], row["reference"]) for row in found] == [(2, 0), (2, 0), (1, 0), (2, 3)]
    assert [row["p_value"] is not None for row in found] == [False, True, False, False]


def test_what_a_time_limit_chose_parts_no_seeds(rows, tmp_path):
    runs = [make_run(tmp_path / "unlimited", 0, 50, "train.epochs=4")]
    for seed, epochs in enumerate((7, 9)):
        limited = ["time_limit_minutes=1", "time_limit_chooses=[train.epochs, model.cells]"]
        steps = [f"train.epochs={epochs}", f"train.step_plan=[[0, {5 * epochs}]]"]
        runs.append(make_run(tmp_path / f"limited-{seed}", seed, 60, *steps, *limited))
        choices = {"train.epochs": (2, epochs), "train.step_plan": (None, [[0, 5 * epochs]])}
        plan = {key: {"instead_of": before, "chosen": after} for key, (before, after) in choices.items()}
        RunFolder(runs[-1]).write("plan.json", {"train": plan})
    assert [(row["count"], row["settings"]) for row in rows(*runs)] == [
        (1, {"train.epochs": 4, "time_limit_minutes": None}),
        (2, {"train.epochs": "chosen", "time_limit_minutes": 1}),
    ]


def test_two_folders_of_images_are_two_rows(rows, tmp_path):
    runs = [make_run(tmp_path / name, seed, 50) for seed, name in enumerate("ab")]
    for folder in map(RunFolder, runs):
        folder.write_config(folder.config().updated({"data.name": "folder", "data.root": folder.path.name}), True)
    assert [row["settings"] for row in rows(*runs)] == [{"data.root": "a"}, {"data.root": "b"}]


def test_a_studys_groups_are_rows_with_their_settings(rows, tmp_path):
    def group(rate, scores, **more):
        trials = [{"seed": seed, "top1": top1, "parameters": 5, "macs": 7} for seed, top1 in enumerate(scores)]
        about = {"name": f"{rate}", "split": "test", "epochs": 2, "chance": 10, "settings": {"train.lr": rate}}
        return about | {"trials": trials} | more

    study = RunFolder(make_run(tmp_path / "study", 0, 0))
    study.write("study.json", {"finished": True, "groups": [group(0.1, [60, 62]), group(1, [80], diverged=["x"])]})
    found = rows(study.path)
    assert [(row["settings"], row["top1"]) for row in found] == [({"train.lr": 0.1}, 61), ({"train.lr": 1}, 45)]
    assert found[1]["p_value"] == pytest.approx(ttest_ind([60, 62], [80, 10], equal_var=False).pvalue)


def test_a_stored_search_is_scored_by_its_supernet_and_a_study_under_way_by_nothing(rows):
    study = ROOT / "tests/stored_trials/version2/study"
    search, whole = rows(study / "trials/search-0", study)
    assert search["score"] == "supernet_top1"
    assert search["supernet_top1"] == RunFolder(study / "trials/search-0").metrics()[-1]["val_top1"]
    assert (whole["score"], whole["unfinished"]) == (None, 1)


@pytest.mark.parametrize(
    ("names", "short"),
    [
        ("r1 r10", "r{1,10}"),
        ("s0_a s1_a", "s{0,1}_a"),
        ("a a-2", "a{,-2}"),
        ("cat car", "cat, car"),
        ("a1 a2 a3 a4 a5", "a{1,...,5}"),
    ],
)
def test_names_are_abridged(names, short):
    assert abridged(names.split()) == short


@pytest.fixture
def awkward_runs(tmp_path):
    return [make_run(tmp_path / AWKWARD, 0, 50), make_run(tmp_path / "_b", 0, 60, f"search.table=-{AWKWARD}")]


def test_names_and_settings_stay_text_in_markdown_and_csv(awkward_runs, tmp_path):
    for _ in range(2):
        markdown, sheet = (nas.report(awkward_runs, out=tmp_path / name)[0].read_text() for name in ("t.md", "t.csv"))
    cells = [token.children for token in MarkdownIt().enable("table").parse(markdown) if token.children]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert {AWKWARD, f"-{AWKWARD}", "_b"} <= {cell[0].content for cell in cells}
    first, second = csv.DictReader(sheet.splitlines())
    assert (first["run"], second["search.table"]) == (f"'{AWKWARD}", f"'-{AWKWARD}")


@pytest.fixture
def text_of():
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        assert not os.environ.get("CI"), "CI must have pdflatex and pdftotext"
        pytest.skip("no pdflatex or pdftotext")
    return lambda pdf: run_process("pdftotext", "-layout", pdf, "-").stdout


def test_the_latex_table_compiles(awkward_runs, text_of, tmp_path):
    for _ in range(2):
        nas.report([*awkward_runs, make_run(tmp_path / "c", 1, 0, state="diverged")], out=tmp_path / "table.tex")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\tiny\input{table}\end{document}")
    run_process("pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex", cwd=tmp_path)
    assert all(part in text_of(tmp_path / "paper.pdf") for part in ("5% &", "[e](f)", "α--", "counts at chance"))


def test_figures_have_labelled_axes_and_replace_only_their_like(awkward_runs, text_of, cli, tmp_path):
    command = "report", *awkward_runs, "--out", tmp_path / "t.csv", "--figures", tmp_path / "figures"
    assert str(figure := tmp_path / "figures" / "top1-macs.pdf") in cli(*command).out.splitlines()
    assert all(part in text_of(figure) for part in ("MACs (M)", "Top-1 (%)", "$x^$"))
    assert b"/Type3" not in figure.read_bytes()
    (mine := tmp_path / "figures" / "train-loss.pdf").write_text("mine")
    error = cli(*command, status=2).err
    assert (str(mine) in error, "another --figures" in error, mine.read_text()) == (True, True, "mine")


@nas.register_method("logs_its_own")
class LogsItsOwn(nas.Method):
    def review(self, search):
        return {"../gap $a_$": search.epoch + 0.5}


@pytest.mark.slow
def test_a_search_shows_beta_beside_alpha_and_its_methods_metrics(text_of, tmp_path):
    settings = [*TINY, "search.edge_normalization=true", "search.arch_lr=0.1", "search.methods=[logs_its_own]"]
    folder = RunFolder.existing(nas.search("quickstart", settings, out=tmp_path / "run")["run"])
    charts = {chart.name: chart for chart in charts_of([folder], compare([folder]))}
    assert list(charts["method-../gap $a_$"].lines.values()) == [[(0, 0.5), (1, 1.5)]]
    powers = np.exp(folder.read_epoch(1)["beta"]["reduce"][2:])
    drawn = [points[-1][1] for points in charts["alpha-reduce"].beside[1].lines.values()]
    assert drawn == pytest.approx(powers / powers.sum())
    assert all(part in (folder.path / "report.html").read_text() for part in ("β, into 1", "../gap $a_$"))

    files = figure_files([charts["alpha-reduce"], *[charts["method-../gap $a_$"]] * 2], tmp_path)
    assert [path.relative_to(tmp_path).name for path in files] == [
        "alpha-reduce.pdf",
        "method-_gap_a__.pdf",
        "method-_gap_a__-2.pdf",
    ]
    write_figure(charts["alpha-reduce"], tmp_path / "alpha.pdf")
    assert all(
        part in text_of(tmp_path / "alpha.pdf") for part in ("softmax(α)", "softmax(β)", "epoch", "skip_connect")
    )
