import base64
import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import TINY, make_images

import nas
from nas.reporting.diagram import draw_cell

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def awkward_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    root = make_images(folder / "images", {MARKUP: 5, "$title & co": 5})
    nas.train("folder", [*TINY, f"data.root={root}"], genotype="darts_v2", out=folder / f"=1+{MARKUP}")
    return folder / f"=1+{MARKUP}"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("no Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def test_the_slider_shows_each_epochs_cell_in_a_browser(finished_run, browser):
    page, problems, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((finished_run / "report.html").as_uri())
    shown = set()
    for epoch, key in enumerate(["Home", "ArrowRight", "End"]):
        page.press("#slider", key)
        genotype = nas.load_genotype(finished_run / "epochs" / f"00{epoch}.json")
        assert page.inner_text("#epoch") == str(epoch)
        for kind in ("normal", "reduce"):
            source = page.get_attribute(f"#epoch-{kind}", "src")
            assert base64.b64decode(source.partition(",")[2]) == draw_cell(genotype, kind, "svg")
            assert (
                page.eval_on_selector(f"#epoch-{kind}", "image => image.decode().then(() => image.naturalWidth)") > 100
            )
            shown.add(source)
    assert len(shown) > 2
    assert f"{json.loads((finished_run / 'result.json').read_text())['top1']:.2f}%" in page.inner_text(".cards")
    assert page.locator(".edges polyline").count() == 2 * 5 * 12
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_names_stay_text_in_a_browser(awkward_run, browser):
    page = browser.new_page()
    page.goto((awkward_run / "report.html").as_uri())
    assert page.inner_text("h1") == page.title() == awkward_run.name
    assert f"$title & co, {MARKUP}" in page.inner_text("body")
    assert page.locator("img[src=x]").count() == 0


def test_the_page_has_every_part(finished_run):
    page = (finished_run / "report.html").read_text()
    parts = ["MACs", "op family", "Skip connections", "entropy", "Learning rate", "channel_divisor: 2", "torch"]
    assert [part for part in parts if part not in page] == []


def test_several_runs_compare_in_a_page_and_a_csv(finished_run, awkward_run, cli, tmp_path):
    page, table = cli("report", finished_run, awkward_run, "--out", tmp_path / "both.html").out.splitlines()
    with open(table, newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["run"] for row in rows] == ["run", f"'{awkward_run.name}"]
    assert float(rows[0]["top1"]) == json.loads((finished_run / "result.json").read_text())["top1"]
    assert page == str(tmp_path / "both.html")
    (tmp_path / "mine.csv").write_text("my own figures")
    assert "did not write" in cli("report", finished_run, awkward_run, "--out", tmp_path / "mine.html", status=2).err
    assert MARKUP not in (tmp_path / "both.html").read_text()
    assert "&lt;img src=x" in (tmp_path / "both.html").read_text()


def test_a_run_with_no_epoch_yet_has_a_page(tmp_path, cli):
    cli("run", "quickstart", *TINY, "runtime.pause_after_minutes=1e-9", "--out", tmp_path)
    assert "no epoch has ended yet" in nas.report(tmp_path)[0].read_text()


def test_the_classes_and_mistakes_shown_are_those_that_predict_gives(cli, browser, tmp_path):
    names = [MARKUP, "=cat", "dog"]
    root = make_images(tmp_path / "images", {f"{split}/{name}": 6 for split in ("train", "test") for name in names})
    for file in (root / "test" / "dog").glob("[01].png"):  # wrongly labelled, and so surely missed
        file.rename(root / "test" / "=cat" / f"stray{file.name}")
    settings = [*TINY, f"data.root={root}", "train.epochs=12", "train.batch_size=6", "train.shown_mistakes=2"]
    run = nas.train("folder", settings, genotype="darts_v2", out=tmp_path / "run")["run"]
    cli("predict", run, root / "test", "--top", 2, "--out", tmp_path / "guesses.csv")
    rows = list(csv.DictReader((tmp_path / "guesses.csv").read_text().splitlines()))
    assert list(rows[0]) == ["image", "class", "probability", "class_2", "probability_2"]
    assert "=cat" not in {row["class"] for row in rows}
    pairs = [(Path(row["image"]).parent.name, row["class"].removeprefix("'")) for row in rows]

    page = browser.new_page()
    page.goto((tmp_path / "run" / "report.html").as_uri())
    order = [head.get_attribute("title") for head in page.locator(".confusion th[scope=row]").all()]
    shown = [int(text or 0) for text in page.locator(".confusion td[style]").all_inner_texts()]
    assert sorted(order) == sorted(names)
    assert shown == [pairs.count((label, guess)) for label in order for guess in order]
    right, guessed = pairs.count(("dog", "dog")), sum(guess == "dog" for _, guess in pairs)
    scores = [f"{100 * value:.2f}" for value in (right / 4, right / guessed, 2 * right / (4 + guessed))]
    assert page.locator("tr:has(td:text-is('dog')) td").all_inner_texts() == ["dog", "4", *scores]
    page.goto((tmp_path / "run" / "mistakes.html").as_uri())
    sources = [image.get_attribute("src") for image in page.locator(".mistakes img").all()]
    pictures = [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in sources]
    assert {own.tobytes() for own in pictures} == {Image.open(own).tobytes() for own in root.glob("test/*/stray*")}
    assert page.locator("img[onerror]").count() == 0


def test_predictions_overwrite_nothing_but_a_csv(cli, finished_run, tmp_path):
    picture = make_images(tmp_path, {"a": 1}) / "a" / "0.png"
    before = picture.read_bytes()
    assert "would replace it" in cli("predict", finished_run, picture, "--out", picture, status=2).err
    assert picture.read_bytes() == before
