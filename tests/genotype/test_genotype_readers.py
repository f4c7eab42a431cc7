import json
import logging
import random
import re
import shlex
import time
from pathlib import Path

import pytest
import yaml

from nas.common import limits
from nas.errors import InputError
from nas.genotype import Genotype
from nas.spaces.genotypes import load_genotype

FORMS = Path(__file__).parents[1] / "genotype_forms"
V1, V2 = load_genotype("darts_v1"), load_genotype("darts_v2")
OLD, PRINTED, DATA, STORED = V1.to_python(), V2.to_python(), V2.to_dict(), V2.to_json()
NNI = json.loads((FORMS / "read/nni3_hub.json").read_text())


def samples(folder):
    return sorted(path for path in (FORMS / folder).iterdir() if path.is_file() and ".expected" not in path.name)


def expected(sample):
    return json.loads(sample.with_suffix(".expected.json").read_text())


def name_in(sample):
    return "CHOSEN" if sample.stem == "genotypes_many" else None


def with_third(item):
    return re.sub(r"(', \d)\)", rf"\1, {item})", PRINTED)


@pytest.mark.parametrize("sample", samples("read"), ids=lambda path: path.name)
def test_every_sample_is_read_however_it_was_saved(sample, tmp_path):
    text = sample.read_text()
    sources = [sample, text]
    for encoding in ("utf-8-sig", "utf-16"):
        sources.append(tmp_path / f"{encoding}{sample.suffix}")
        sources[-1].write_text(text, encoding=encoding, newline="\r\n")
    for source in sources:
        assert load_genotype(source, name_in(sample)).to_dict() == expected(sample)


@pytest.mark.parametrize("sample", samples("read-or-refuse"), ids=lambda path: path.name)
def test_forms_that_are_not_read_are_refused_by_name(sample):
    with pytest.raises(InputError, match=re.escape(sample.name)):
        load_genotype(sample)


READ = {
    "another class": PRINTED.replace("Genotype", "gt.Arch"),
    "another class in a log": "12:00 best " + PRINTED.replace("Genotype", "Arch") + " acc 91",
    "positional fields": re.sub(r"\w+=", "", PRINTED),
    "indented": f"    x = 1\n    best = {PRINTED}\n",
    "numpy strings": re.sub(r"('\w+')", r"np.str_(\1)", PRINTED),
    "numpy weights": with_third("np.float32(0.25)"),
    "tensor weights": with_third("tensor(0.25, device='cuda:0')"),
    "quoted weights": with_third("'0.25'"),
    "a shared constant": "ALL = [2, 3, 4, 5]\nA = " + PRINTED.replace("[2, 3, 4, 5]", "ALL"),
    "an alias": f"A = {PRINTED}\nB = A\nprint(B.normal)",
    "a name bound twice": f"genotype = {OLD}\ngenotype = {PRINTED}",
    "a string in Python": f'genotype = "{PRINTED}"',
    "a shell command": f'python augment.py --name c10 \\\n  --genotype "{PRINTED}" --epochs 600',
    "a shell's single quotes": shlex.join(["python", "train.py", "--genotype", PRINTED]),
    "a shell's continued lines": 'python a.py --g "' + PRINTED.replace(", reduce", ", \\\n reduce") + '"',
    "a comment in a script": f'python a.py --g "{PRINTED}"\n# python a.py --g "{OLD}"',
    "a Python dict": repr(DATA | {"normal_concat": range(2, 6)}),
    "an assigned dict": f"arch = {DATA}",
    "a dict under a key": repr({"epoch": 3, "genotype": DATA}),
    "JSON under a key": json.dumps({"top1": 97.2, "genotype": DATA}),
    "JSON with the printed form": json.dumps({"genotype": PRINTED, "parent": OLD}),
    "JSON that quotes another": V2.to_json(parent=OLD),
    "JSON with a comment": f"// was {OLD}\n{STORED}",
    "JSON in a Markdown fence": f"```json\n{STORED}```\n",
    "JSON with tabs": json.dumps(DATA, indent="\t"),
    "JSON with a last comma": STORED.replace("\n}", ', "best": true,\n}'),
    "quoted numbers": re.sub(r"\b(\d)\b", r'"\1"', STORED),
    "YAML": yaml.safe_dump(DATA),
    "YAML on one line": yaml.safe_dump(DATA, default_flow_style=True, width=999),
    "YAML under a key": yaml.safe_dump({"seed": 1, "genotype": DATA}),
    "YAML with the printed form": yaml.safe_dump({"genotype": PRINTED, "parent": OLD}),
    "YAML that quotes another": yaml.safe_dump(DATA | {"parent": OLD}),
    "a log that looks like YAML": f"genotype: {OLD}\nepoch 2\ngenotype: {PRINTED}\n",
    "a log that starts like JSON": f"{{'lr': 0.025}}\n[12:00] {OLD}\n[12:01] {PRINTED}\n",
    "a log of JSON lines": "\n".join(json.dumps({"genotype": text}) for text in (OLD, PRINTED)),
    "a log resumed after a cut": f"12:00 {OLD[:90]}12:05 restarted (pid 7)\n12:06 {PRINTED}\n",
}


@pytest.mark.parametrize("form", READ)
def test_forms_that_people_keep(form):
    assert load_genotype(READ[form]) == V2


REFUSED = {
    "a repeated JSON key": (STORED.replace('"reduce":', '"normal":'), "line 10: .*'normal' appears twice"),
    "a repeated YAML key": ("normal: []\nreduce: []\nnormal: []\n", "line 3: duplicate key 'normal'"),
    "a repeated field": (PRINTED.replace("reduce=", "normal="), "'normal' appears twice"),
    "a tab in YAML": ("normal:\n\t- [a, 0]\n", "line 2: .*tab"),
    "a misspelt JSON key": (STORED.replace('"reduce":', '"reduction":'), "line 10: .*mean 'reduce'"),
    "a misspelt YAML key": ("a: 1\nnormal: []\nnormal_conact: []", "line 3: .*mean 'normal_concat'"),
    "a misspelt field": (PRINTED.replace("normal=", "nromal="), "'nromal'. Did you mean 'normal'"),
    "a misspelt outer key": (json.dumps({"genotpye": DATA}), "Did you mean 'genotype'"),
    "a missing key": (json.dumps({"normal": DATA["normal"]}), "'normal_concat' is missing"),
    "a missing comma": (STORED.replace("5],\n", "5]\n", 1), "line 9: .*commas"),
    "a further field": (PRINTED[:-1] + ", connects=[1])", "'connects'"),
    "whole third items": (with_third(1), r"\(op, to, from\)"),
    "a node of three edges": (
        json.dumps(DATA | {"normal": [DATA["normal"][:3], DATA["normal"][3:4]]}),
        "node 2 of 'normal' has 3",
    ),
    "quotes lost to the shell": (PRINTED.replace("'", ""), "needs quotes"),
    "a cut-off genotype": (PRINTED[:-20], "cut off"),
    "an invalid last genotype": (f"0: {OLD}\n1: " + PRINTED.replace("dil_conv_3x3", "none"), "line 2.*none"),
    "several names": (f"A = {OLD}\nB = {PRINTED}", "--name: A, B"),
    "several names in a broken file": (f"A = {OLD}\nprint 'hi'\nB = {PRINTED}", "line 2"),
    "several names in a script": (f'A="{OLD}"\nB="{PRINTED}"', "several genotypes"),
    "several in a dict": (f"ALL = {{'a': {OLD}, 'b': {PRINTED}}}", "several genotypes"),
    "a genotype replaced by code": (f"A = {OLD}\nA = mutate(A)", "line 2: This is code"),
    "a genotype changed by item": (f"A = {OLD}\nA.normal[0] = ('x', 0)", "line 2: A is changed"),
    "a genotype changed by method": (f"A = {OLD}\nA.normal_concat.pop()", "line 2: A is changed"),
    "a genotype changed in a branch": (f"A = {OLD}\nif new:\n    A = {PRINTED}", "A is changed"),
    "a command with only a name": ("python train.py --arch DARTS", "No genotype found"),
    "NNI without an input": (json.dumps({k: v for k, v in NNI.items() if k != "reduce/input_3_1"}), "lacks"),
    "NNI with a third edge": (json.dumps(NNI | {"normal/op_3_2": "skip_connect"}), "normal/op_3_2"),
    "NNI 1": ((FORMS / "read-or-refuse/nni1_names.json").read_text(), "NNI 1's exports are not read"),
    "NNI with loose ends": (json.dumps(NNI | {"normal/op_6_0": "skip_connect"}), "concatenated"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_anything_else_is_refused_with_the_cause(case):
    text, message = REFUSED[case]
    with pytest.raises(InputError, match=message):
        load_genotype(text)


def test_names_choose_only_in_python_source():
    many = FORMS / "read/genotypes_many.py"
    assert load_genotype(many, "RUN_A") != load_genotype(many, "RUN_B")
    with pytest.raises(InputError, match=r"--name: RUN_A, RUN_B, genotype, CHOSEN\.$"):
        load_genotype(many)
    with pytest.raises(InputError, match="Did you mean 'CHOSEN'"):
        load_genotype(many, "CHOSE")
    with pytest.raises(InputError, match="Leave out the name"):
        load_genotype("darts_v2", "CHOSEN")


def test_a_log_cut_anywhere_gives_its_last_complete_genotype_and_says_which(caplog):
    caplog.set_level(logging.INFO, "nas")
    whole = f"12:00 start\n12:01 genotype = {OLD}\n12:02 genotype = {PRINTED}"
    for cut in range(1, len(PRINTED)):
        assert load_genotype(whole[:-cut]) == V1
        assert "line 2" in caplog.messages[-1]
    assert load_genotype(whole) == V2
    assert "line 3" in caplog.messages[-1]


def test_a_long_log_is_read_and_a_longer_file_refused(tmp_path):
    path = tmp_path / "search.log"
    path.write_text(f"12:00 {OLD}\n" * 5000 + f"12:01 {PRINTED}\n" + "12:02 loss (0.1)\n" * 100_000)
    assert load_genotype(path) == V2
    with path.open("ab") as file:
        file.truncate(limits.GENOTYPE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MB"):
        load_genotype(path)


def test_nothing_is_executed(tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert load_genotype(f"{touch}\nA = {PRINTED}") == V2
    for text in (PRINTED.replace("[2, 3, 4, 5]", touch), f"normal: !!python/object/apply:eval [{touch}]"):
        with pytest.raises(InputError):
            load_genotype(text)
    assert not (tmp_path / "ran").exists()


EXCESSIVE = {
    "JSON nesting": '{"normal": ' + "[" * 100_000 + "]" * 100_000 + "}",
    "provenance nesting": V2.to_json(note=json.loads("[" * 40 + "]" * 40)),
    "Python nesting": "Genotype(normal=" + "[" * 150 + "]" * 150 + ")",
    "YAML nesting": "normal: " + "[" * 100_000,
    "signs": "Genotype(normal=[" + "-" * 50_000 + "1])",
    "sums": "Genotype(normal=[" + "1+" * 20_000 + "1])",
    "a vast range": PRINTED.replace("[2, 3, 4, 5]", f"list(range(2, {10**30}))"),
    "a vast product": PRINTED.replace("[2, 3, 4, 5]", "[2] * 10**10"),
    "a vast number": PRINTED.replace("[2, 3, 4, 5]", f"[0x{'f' * 9000}]"),
    "doubling names": "a = [0]\n" + "a = [a, a]\n" * 500 + PRINTED.replace("[2, 3, 4, 5]", "a"),
    "doubling aliases": "normal: &a0 [0]\n" + "".join(f"k{i}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)),
    "openings": "Genotype(\n" * 200_000,
    "spaces": "(" + " " * 900_000 + "\n",
}


@pytest.mark.parametrize("case", EXCESSIVE)
def test_excessive_input_is_refused_quickly_and_briefly(case):
    start = time.process_time()
    with pytest.raises(InputError) as refusal:
        load_genotype(EXCESSIVE[case])
    assert time.process_time() - start < 5
    assert len(str(refusal.value)) < 400


SCRAPS = [*"()[]{}'\"\\,:=#*&!-.\n\t \0\ud800é019", "None", "1e999", "**", "range(", "Genotype(", "normal"]


def mangle(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 1, 1, 5, 40, len(text)])
        text = text[:start] + rng.choice(["", text[start:end] * 2, *rng.sample(SCRAPS, 3)]) + text[end:]
    return text


@pytest.mark.filterwarnings("error")
def test_mangled_text_gives_a_genotype_or_a_clear_error():
    rng = random.Random(0)
    texts = [path.read_text() for path in samples("read") + samples("read-or-refuse")] + list(READ.values())
    outcomes = set()
    for _ in range(3000):
        text = mangle(rng.choice(texts), rng)
        start = time.process_time()
        try:
            genotype = load_genotype(text)
        except InputError as error:
            assert 20 < len(str(error)) < 700
            outcomes.add(InputError)
        else:
            assert load_genotype(genotype.to_json()) == genotype
            outcomes.add(Genotype)
        assert time.process_time() - start < 2
    assert outcomes == {Genotype, InputError}
