"""Searches and studies on a table, whose best network is planted."""

import json
from itertools import product
from statistics import fmean

import numpy as np
import pytest
from support import candidates, resolved

import nas
from nas.experiment.study_record import mean_curve
from nas.reporting.candidates import pareto_front
from nas.searching.strategies.guided import expected_scores
from nas.spaces.families import space_of
from nas.spaces.nb201.genotype import Nb201Genotype

OPS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3")
WORTH = np.random.RandomState(0).rand(6, 4) + np.arange(4) / 3
CELLS = {
    Nb201Genotype(tuple(OPS[op] for op in ops)).text: round(10 * WORTH[range(6), ops].sum(), 3)
    for ops in product(range(4), repeat=6)
}
NO_DATA = ["data.root=/nowhere/at/all", "search.table_column=valid"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """`nwot` follows the score loosely, and is blank for a cell whose first edge is a skip."""
    path, noise = tmp_path_factory.mktemp("table") / "cells.csv", np.random.RandomState(1)
    rows = (
        f"{text},{score},{'' if text.startswith('|skip') else score + 8 * noise.randn()},{score + 1}\n"
        for text, score in CELLS.items()
    )
    path.write_text("arch,valid,nwot,test\n" + "".join(rows))
    return path


@pytest.mark.parametrize("strategy", ["random", "evolution", "guided"])
def test_a_search_looks_its_trials_up_and_opens_no_data(strategy, table, tmp_path, cli):
    command = ["search", "nb201_cifar10", *NO_DATA, f"search.table={table}", f"search.strategy={strategy}"]
    command += ["search.trials=40", "search.max_parameters=450e3", "search.max_skips=2", "--out", tmp_path]
    result, lines = json.loads(cli(*command).out), candidates(tmp_path)
    cells, space = [nas.load_genotype(line["text"]) for line in lines], space_of(resolved("nb201_cifar10"))
    assert len(lines) == len(set(map(space.identity, cells))) == 40
    for line, cell in zip(lines, cells, strict=True):
        big, small = map(cell.edges.count, ("nor_conv_3x3", "nor_conv_1x1"))
        assert line["score"] == CELLS[line["text"]]
        assert line["parameters"] == 73306 + 243040 * big + 28000 * small <= 450e3
        assert cell.is_connected
        assert cell.edges.count("skip_connect") <= 2
    assert any(line["text"].startswith("|skip") for line in lines) == (strategy != "guided")
    best = max(lines, key=lambda line: line["score"])
    assert (nas.load_genotype(tmp_path).text, result["macs"]) == (best["text"], best["macs"])
    assert "Pareto front" in (tmp_path / "report.html").read_text()
    assert json.loads(cli(*command).out) == result
    assert "search.trials was 40" in cli(*command, "search.trials=41", status=2).err
    assert "no α" in cli("derive", tmp_path, status=2).err


def test_a_study_ranks_the_strategies_by_a_column_that_no_search_saw(table, tmp_path, cli):
    command = ["study", "nb201_cifar10", *NO_DATA, f"search.table={table}", "search.trials=30", "study.searches=20"]
    command += ["study.strategies=[guided, evolution, random]", "study.table_column=test", "--json", "--out", tmp_path]
    study = json.loads(cli(*command).out)
    guided, evolution, random, unsearched = study["groups"]
    assert guided["mean"] > evolution["mean"] > random["mean"] > unsearched["mean"]
    assert "which exceeds" in study["verdicts"][1]
    assert guided["mean"] == pytest.approx(fmean(CELLS[trial["text"]] + 1 for trial in guided["trials"]))
    assert guided["curve"][-1] == [30, pytest.approx(guided["mean"] - 1, abs=1e-3)]
    assert "against trials" in (tmp_path / "report.html").read_text()
    assert "study.searches was 20" in cli(*command, "study.searches=2", status=2).err
    alone = [*NO_DATA, f"search.table={table}", "search.trials=30", "search.strategy=guided", "seed=7"]
    nas.search("nb201_cifar10", alone, out=tmp_path / "alone")
    assert nas.load_genotype(tmp_path / "alone").text == guided["trials"][7]["text"]


def test_without_trials_guided_takes_the_proxies_first_choice(table, tmp_path, caplog):
    nas.search("nb201_cifar10", [*NO_DATA, f"search.table={table}", "search.strategy=guided"], out=tmp_path)
    assert CELLS[nas.load_genotype(tmp_path).text] > np.quantile(list(CELLS.values()), 0.9)
    assert "taken untried" in caplog.text


def test_score_looks_a_proxy_up(table):
    header, *rows = (line.split(",") for line in table.read_text().splitlines())
    wanted = [rows[-1], rows[1500]]
    scores = nas.score("nb201_cifar10", [*NO_DATA, f"search.table={table}"], genotypes=[row[0] for row in wanted])
    assert scores == [{"text": row[0], header[2]: float(row[2]) if row[2] else None} for row in wanted]
    assert scores[1]["nwot"] is None


CLEAN = "arch,acc\n00000000,45.5\n01201201,90.25\n22222222,80\n"
FORMS = {
    "semicolons and decimal commas": "arch;acc\r\n00000000;45,5\r\n01201201;90,25\r\n22222222;80\r\n",
    "tabs and capitals": "\ufeffACC\t Arch\n45.5\t00000000\n90.25\t01201201\n80\t22222222",
    "a title and empty rows": "Results, 2024\n\narch,acc,\n,,\n00000000,45.5,\n\n01201201,90.25,\n22222222,80,\n",
    "quotes and an index": '"","arch","acc"\n"1","00000000","45.5%"\n"2","01201201",90.25\n"3","22222222",80\n',
    "blanks and repeats": CLEAN + "11111111,\n11111112,NA\n11111121,nan\narch,acc\n22222222,80.0\n",
}


def macro_search(text, tmp_path, *settings):
    (tmp_path / "table.csv").write_bytes(text.encode())
    given = [f"search.table={tmp_path / 'table.csv'}", "search.strategy=evolution", "search.trials=9"]
    nas.search("macro_cifar10", [*given, *settings], out=tmp_path / "run")
    return {line["text"]: line["score"] for line in candidates(tmp_path / "run")}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_read_however_it_was_saved(form, tmp_path, caplog):
    assert macro_search(FORMS[form], tmp_path) == {"00000000": 45.5, "01201201": 90.25, "22222222": 80}
    assert "no more than 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (CLEAN.replace("\n012", "\n12"), [], "line 3 .* leading zero"),
        (CLEAN.replace("arch", "net"), [], "no header with a column called 'arch'"),
        (CLEAN.replace("90.25", "high"), [], "line 3: 'acc' is 'high'"),
        ("arch;acc\n00000000;45,5\n01201201;1.200\n", [], "line 3: 'acc' is '1.200', and other cells have decimal"),
        (CLEAN.replace("90.25", "90,25"), [], "line 3 has 3 cells"),
        (CLEAN.replace("22222222", "darts_v2"), [], "line 4: 'darts_v2' is not the text"),
        (CLEAN + "22222222,81\n", [], "line 5: an earlier row"),
        (CLEAN + '"22222221,81\n', [], "quotation mark"),
        ("arch,acc\n", [], "no rows"),
        ("arch,acc,time\n22222222,1,2\n", [], "Set search.table_column .* acc, time"),
        (CLEAN, ["search.table_column=accu"], "Did you mean 'acc'"),
        (CLEAN, ["search.table_column=accu", "search.trials=0"], "Did you mean 'acc'"),
        (CLEAN, ["model.family=nb201", "search.space=nb201"], "of the family mobile"),
        (CLEAN, ["search.space=[mb3_3x3, mb6_5x5]", "search.max_macs=60e6"], "No network of search.space in"),
        (CLEAN, ["search.table=missing.csv"], "Cannot read"),
        (CLEAN, ["search.table=null", "search.table_column=acc"], "needs a table"),
        (CLEAN, ["search.strategy=guide"], "Did you mean 'guided'"),
        (CLEAN, ["search.strategy=guided", "search.proxies=[nwott]"], "Did you mean 'nwot'"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(text, settings, words, tmp_path):
    with pytest.raises(nas.InputError, match=words):
        macro_search(text, tmp_path, *settings)
    assert not (tmp_path / "run").exists()


def test_a_study_says_when_its_table_makes_a_poor_judge(tmp_path, caplog):
    (tmp_path / "table.csv").write_text(CLEAN)
    settings = [f"search.table={tmp_path / 'table.csv'}", "search.table_column=acc", "study.strategies=[guided]"]
    nas.study("macro_cifar10", [*settings, "study.table_column=acc"], out=tmp_path / "study")
    for words in ("taken untried", "by MACs alone", "both steers the searches and judges"):
        assert words in caplog.text


def test_a_users_strategy_is_held_to_the_rules(tmp_path):
    @nas.register_strategy("climbing")
    class Climbing(nas.Strategy):
        def propose(self):
            return self.rng.choice(["00000000", "22222222", "01201201", "11111111"])

    assert macro_search(CLEAN, tmp_path, "search.strategy=climbing", "search.max_macs=90e6").keys() == {
        "00000000",
        "01201201",
    }
    with pytest.raises(nas.InputError, match="built-in"):
        nas.register_strategy("guided")(Climbing)


def test_the_gaussian_process_is_a_conditioned_normal():
    points, scores = np.random.RandomState(0).rand(6, 3), np.array([3.0, 1, 4, 2, 5])
    joint = np.exp(-((points[:, None] - points) ** 2).sum(axis=2) / 0.7) + np.diag([0.2] * 5 + [0])
    precision = np.linalg.inv(joint)[5]
    mean, deviation = expected_scores(points[:5], scores, points[5:], 0.7)
    assert mean == pytest.approx(-precision[:5] @ (scores - 3) / 2**0.5 / precision[5])
    assert deviation == pytest.approx(precision[5] ** -0.5)


def test_the_pareto_front_holds_all_that_nothing_beats():
    points = list(map(tuple, np.random.RandomState(0).randint(12, size=(25, 2)).tolist()))
    unbeaten = {own for own in points if not any(c <= own[0] and s >= own[1] and (c, s) != own for c, s in points)}
    assert pareto_front(points) == sorted(unbeaten)


def test_the_mean_curve_starts_when_every_search_has_a_score():
    assert mean_curve([[(1, 10), (4, 20)], [(2, 30), (3, 50)]]) == [(2, 20), (3, 30), (4, 35)]
