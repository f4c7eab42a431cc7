"""Stands in for SLURM's commands, by the name that it is called with. A job is a process group of this machine."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

COMMANDS = ("sbatch", "srun", "squeue", "scancel", "scontrol")


def install(folder):
    (folder / "queue").mkdir(parents=True)
    for name in COMMANDS:
        (folder / name).write_text(f"#!{sys.executable} -S\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)


def jobs(folder):
    """Each one's id, name, place in its array and process group."""
    return [(file.name, *file.read_text().split()) for file in sorted((folder / "queue").glob("*[0-9]"))]


def sbatch(folder, script):
    text = Path(script).read_text()
    if "--partition=none" in text:
        sys.exit("sbatch: error: invalid partition specified: none")
    name, array = re.search("--job-name=(.*)", text)[1], re.search(r"--array=0-(\d+)", text)
    with (folder / "submitted").open("a") as record:
        record.write(text)
    for place in map(str, range(int(array[1]) + 1)) if array else ["N/A"]:
        variables = {"SLURM_JOB_ID": str(os.getpid())}
        variables |= {"SLURM_ARRAY_JOB_ID": str(os.getpid()), "SLURM_ARRAY_TASK_ID": place} if array else {}
        entry = folder / "queue" / (str(os.getpid()) + f"_{place}" * bool(array))
        life = f'trap : TERM; while bash -c "$0"; rm {entry}.again; do :; done; until rm {entry}; do sleep 0.1; done'
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        job = subprocess.Popen(["bash", "-c", life, text], env=os.environ | variables, start_new_session=True, **quiet)
        entry.with_suffix(".new").write_text(f"{name} {place} {job.pid}")
        entry.with_suffix(".new").rename(entry)
    print(f"Submitted batch job {os.getpid()}")


if __name__ == "__main__":
    command, words = Path(sys.argv[0]), sys.argv[1:]
    names = [name for word in words if word.startswith("--name=") for name in word[7:].split(",")]
    if command.name == "sbatch":
        sbatch(command.parent, *words)
    elif command.name == "srun":
        os.execv(words[5], words[5:])
    elif command.name == "scontrol":
        (command.parent / "queue" / f"{words[1]}.again").touch()
    elif command.name == "squeue":
        print(*(f"{name} {place}" for _, name, place, _ in jobs(command.parent) if name in names), sep="\n")
    else:
        for group in (int(group) for _, name, _, group in jobs(command.parent) if name in names):
            os.killpg(group, signal.SIGTERM)
