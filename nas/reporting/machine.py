"""What `nas bench` and `nas doctor` found out about a machine, as text."""

from typing import Any

from nas.common.progress import clock
from nas.reporting.tables import Result, Table


def bench_text(result: Result) -> str:
    cases = result["cases"]
    speed = Table(
        ("case", "back end", "batch", "s/step", "baseline s/step", "speed", "compiled s/step", "speed"),
        [
            (
                *(case["name"], case["backend"] + " with graphs" * case["cuda_graphs"], case["batch_size"]),
                *(_seconds(case["product"]), _seconds(case["baseline"]), f"{case['speedup']:.1f}×"),
                *((_rival(case["compiled"]), f"{case['compiled_speedup']:.1f}×") if "compiled" in case else ("", "")),
            )
            for case in cases
        ],
    )
    size = Table(
        ("case", "peak MB", "operators", "recipe hours"),
        [
            (
                case["name"],
                f"{_both(case, 'peak_mb', ',')} = {case['memory_ratio']:.2f}",
                _both(case, "operators", ","),
                _both(case, "recipe_hours", ",.1f"),
            )
            for case in cases
        ],
    )
    counted = [(case["name"], case["on_card"]) for case in cases if case["on_card"]]
    on_card = Table(
        ("counted for Triton on sm_90", "batch", "launches", "GB moved", "scoring adds launches", "and GB"),
        [(name, counts["batch_size"], *_traffic(counts), *_traffic(counts["scoring"])) for name, counts in counted],
    )
    extended = Table(
        ("extended", "back end", "batch", "s/step", "the command's s/step", "time"),
        [
            (
                *(case["name"], case["backend"], case["batch_size"]),
                *(_seconds(case["extended"]), _seconds(case["product"]), f"{case['ratio']:.2f}×"),
            )
            for case in result["extensions"]
        ],
    )
    keys = ("photographs", "files_per_second", "packed_per_second", "packing_per_second", "packed_bytes")
    loading = Table(
        ("loading on one core", "photographs", "files/s", "packed/s", "packing/s", "packed bytes each", "speed"),
        [("ImageNet training", *(round(loading[key]) for key in keys), f"{loading['speedup']:.1f}×")]
        if (loading := result.get("loading"))
        else [],
    )
    return _joined(result["hardware"], speed, size, on_card, extended, loading)


def doctor_text(result: Result) -> str:
    if "kernels" in result:
        keys = "name", "registers", "spill_bytes", "shared_bytes"
        title = (
            f"{len(result['kernels'])} kernels for {result['card']}, in {result['precision']} and float32. "
            f"A block may have {result['shared_limit_bytes']:,} shared bytes."
        )
        return _joined(title, Table(keys, [[kernel[key] for key in keys] for kernel in result["kernels"]]))
    devices = [(device["device"], device["name"], device["problem"]) for device in result["devices"]]
    backends = [(backend["name"], backend["problem"] or "yes") for backend in result["backends"]]
    checks = [
        (
            *(check["stage"], check["backend"], check["problem"] or "agrees", _milliseconds(check["seconds"])),
            *(check["replay_problem"] or _milliseconds(check["replay_seconds"]), check["check_seconds"]),
        )
        for check in result["checks"]
    ]
    return _joined(
        ", ".join(f"{name} {version}" for name, version in result["software"].items()),
        Table(("device", "is", "problem"), devices),
        Table(("back end", f"runs on {result['device']} in {result['precision']}"), backends),
        Table(("stage", "back end", "verdict", "ms/step", "replayed", "check's seconds"), checks),
    )


def _joined(title: str, *tables: Table) -> str:
    return "\n\n".join([title, *(table.text() for table in tables if table.rows)])


def _seconds(side: Result) -> str:
    return "{seconds:.3f} ({fastest:.3f}–{slowest:.3f})".format(**side)


def _rival(side: Result) -> str:
    return _seconds(side) + " with graphs" * side["cuda_graphs"] + " WITHOUT graphs" * bool(side["graph_problem"])


def _traffic(counts: dict[str, Any]) -> tuple[int, float]:
    return counts["launches"], counts["bytes"] / 1e9


def _both(case: Result, key: str, style: str) -> str:
    return f"{case['product'][key]:{style}} / {case['baseline'][key]:{style}}"


def _milliseconds(seconds: Any) -> float | None:
    return seconds and 1000 * seconds


def plan_text(plan: dict[str, Any]) -> str:
    stages = {"Search": "search_seconds", "Retraining": "train_seconds", "In all": "total_seconds"}
    lines = [f"{name}: about {clock(plan[key])}" for name, key in stages.items() if plan[key]]
    lines.append(f"Memory: {plan['peak_mb']:,} MB, on {plan['device']}")
    if plan["chosen"]:
        lines.append(
            "The time limit would choose " + " ".join(f"{key}={value}" for key, value in plan["chosen"].items())
        )
    return "\n".join(lines)
