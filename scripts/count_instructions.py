"""A step's warp instructions by kernel, from the sm_90 machine code, and an estimate of its time. It needs no card."""

import argparse
import json
import os

os.environ["TRITON_INTERPRET"] = "0"  # the interpreter cannot compile

from nas.benchmark.counting.estimate import estimate
from nas.errors import InputError, suggest
from nas.reporting.tables import Table
from nas.workflows.benchmarking import CASES, case_job

UNITS = {"launches": 1, "bytes": 1e9, "instructions": 1e9, "seconds": 1e-3}
HEADINGS = "launches", "GB moved", "G warp instructions", "estimated ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="CASE|KEY=VALUE", help="cases of `nas bench`; by default, all")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    settings = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word] or list(CASES)
    for name in set(names) - CASES.keys():
        parser.error(f"Unknown case '{name}'. {suggest(name, CASES)}")
    try:
        jobs = {name: case_job(CASES[name], settings, on_card=True) for name in names}
    except InputError as error:
        parser.error(str(error))
    results = {}
    for name, job in jobs.items():
        results[name] = rows = estimate(job)
        rows["total"] = {key: sum(row[key] for row in rows.values()) for key in UNITS}
        if not arguments.json:
            shown = [[kernel, *(row[key] / unit for key, unit in UNITS.items())] for kernel, row in rows.items()]
            print(Table([f"{name}, batch {job.batch_size}", *HEADINGS], shown).text(), end="\n\n", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
