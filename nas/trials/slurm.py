"""Trials as a SLURM job array. submitit submits and requeues them, and the queue says which are still under way."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from nas.errors import ChildFailed, InputError, RunError
from nas.runtime.children import command_line
from nas.runtime.processes import child_environment
from nas.runtime.stopping import PARENT
from nas.store.run_folder import JOBS_FILE, RunFolder
from nas.trials.trial import Trial

if TYPE_CHECKING:
    from submitit import AutoExecutor

log = logging.getLogger("nas")

_MOST_TIMEOUTS = 1000
_ATTEMPTS = 3  # in a row, that save nothing
_POLL_SECONDS = 1, 60  # at first, and at most
_SILENCE_SECONDS = 900  # of the controller, before we give up


class OnSlurm:
    """Making one refuses what submitit would. `jobs.json` has each trial's job, by its name and its place in the array.

    That file is written before anything is submitted, so that no kill leaves a job that the next command overlooks.
    """

    def __init__(self, study: RunFolder, parameters: Mapping[str, Any], parallel: int | None) -> None:
        self.study, self.files = study, study.path.absolute() / "jobs"
        if not find_spec("submitit"):
            raise InputError("study.slurm needs submitit. Install it with `pip install '.[slurm]'` in nas's folder.")
        if missing := [name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
            raise InputError(f"study.slurm needs SLURM's {missing[0]}. Start it on a cluster, or remove the key.")
        if "%" in str(self.files):
            raise InputError(f"SLURM would expand the % in {self.files.parent}. Choose another --out.")
        self.parameters = {key.removeprefix("slurm_"): value for key, value in parameters.items()}
        self.name = self.parameters.pop("name", None) or self.parameters.pop("job_name", "nas")
        if "," in str(self.name):
            raise InputError(f"study.slurm.name is '{self.name}', which squeue could not find. Remove the comma.")
        for key in ("nodes", "tasks_per_node", "ntasks_per_node"):
            if self.parameters.get(key, 1) != 1:
                raise InputError(f"study.slurm.{key} must be 1, since each run is one process. Remove it.")
        if parallel and self.parameters.setdefault("array_parallelism", parallel) != parallel:
            raise InputError("study.parallel and study.slurm.array_parallelism differ. Remove one.")
        self._executor(self.name)

    def run(self, trials: Iterable[Trial]) -> None:
        """A job that left the queue unfinished, and without an error, is submitted again. Ctrl-C cancels them all."""
        unfinished = {trial.folder.path.name: trial for trial in trials}
        jobs: dict[str, list[str]] = self.study.read(JOBS_FILE).get("jobs", {})
        attempts, failed, pause = Counter[tuple[str, float]](), dict[str, ChildFailed](), float(_POLL_SECONDS[0])
        for name in unfinished:
            self._file(name, "failed").unlink(missing_ok=True)  # the same command tries it again
        try:
            while True:
                queued = _queue({job for job, _ in jobs.values()})
                jobs = {name: job for name, job in jobs.items() if job in queued}
                for name in [name for name in unfinished if name not in jobs]:
                    attempt = name, _last_saved(trial := unfinished[name])
                    attempts[attempt] += 1
                    if trial.is_done():
                        del unfinished[name]
                        log.info(f"Trial {name} has ended. {len(unfinished)} to go.")
                    elif self._file(name, "failed").exists() or attempts[attempt] > _ATTEMPTS:
                        del unfinished[name]
                        failed[name] = self._failure(name)
                        log.warning(failed[name].args[0])
                if waiting := [trial for name, trial in unfinished.items() if name not in jobs]:
                    jobs, pause = self._submit(waiting, jobs), _POLL_SECONDS[0]
                if not unfinished:
                    break
                time.sleep(pause := min(1.2 * pause, _POLL_SECONDS[1]))
        except KeyboardInterrupt as stop:
            if stop.args == (signal.SIGTERM,):
                log.info("The jobs go on without this process.")
            else:
                for job in {job for job, _ in self.study.read(JOBS_FILE).get("jobs", {}).values()}:
                    subprocess.run(["scancel", f"--name={job}"], check=False)
                log.info("The jobs are cancelled. Each saves its run.")
            raise
        self._keep(jobs)
        for error in failed.values():
            raise error

    def _submit(self, trials: list[Trial], jobs: dict[str, list[str]]) -> dict[str, list[str]]:
        from submitit.core.utils import FailedJobError, FailedSubmissionError, environment_variables
        from submitit.helpers import clean_env

        from nas.trials.slurm_job import Job

        self.files.mkdir(exist_ok=True)
        array, new, work = f"{self.name}-{secrets.token_hex(4)}", {}, []
        variables = {key: value for key, value in child_environment().items() if key in ("PYTHONPATH", "SLURM_CONF")}
        outside_our_own_job = clean_env() if "SLURM_JOB_ID" in os.environ else nullcontext()
        for place, trial in enumerate(trials):
            name, folder = trial.folder.path.name, RunFolder(trial.folder.path.absolute())
            words = command_line(trial.command, trial.config, trial.genotype, folder, self._file(name, "yaml"))
            work.append(Job(words, variables, PARENT, self._file(name, "log"), self._file(name, "failed")))
            new[name] = [array, str(place) if len(trials) > 1 else "N/A"]  # submitit makes no array of one
        self._keep(jobs | new)
        try:
            with outside_our_own_job, environment_variables(**variables):
                first = self._executor(array).submit_array(work)[0]
        except (FailedJobError, FailedSubmissionError) as error:
            self._keep(jobs)
            reason = str(error).strip().splitlines()
            raise InputError("SLURM refused the jobs. Check study.slurm.", *reason[-5:]) from None
        log.info(f"Submitted {len(trials)} trial(s) as job {first.job_id.partition('_')[0]}. Logs are in {self.files}.")
        return jobs | new

    def _executor(self, name: str) -> "AutoExecutor":
        from submitit import AutoExecutor

        shared = ("timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
        parameters = {key if key in shared else f"slurm_{key}": value for key, value in self.parameters.items()}
        of_executor = {key: parameters.pop(key) for key in ("slurm_max_num_timeout",) if key in parameters}
        executor = AutoExecutor(self.files, "slurm", **{"slurm_max_num_timeout": _MOST_TIMEOUTS} | of_executor)
        try:
            executor.update_parameters(name=name, **parameters)
        except (AssertionError, NameError, TypeError, ValueError) as error:
            raise InputError("submitit refuses study.slurm.", *str(error).splitlines()) from None
        return executor

    def _failure(self, name: str) -> ChildFailed:
        if not (file := self._file(name, "failed")).exists():
            return ChildFailed(f"The job of {name} ended {_ATTEMPTS} times and saved nothing. See {self.files}.", 1)
        status, record = int(file.read_text(encoding="utf-8") or 1), self._file(name, "log")
        last = record.read_text(encoding="utf-8", errors="replace").splitlines()[-1:]
        how = "was killed, perhaps for its memory" if status < 0 else f"failed: {''.join(last).rstrip('.')}"
        return ChildFailed(f"The trial {name} {how}. See {record}.", 2 if status == 2 else 1)

    def _keep(self, jobs: dict[str, list[str]]) -> None:
        if jobs:
            self.study.write(JOBS_FILE, {"jobs": jobs})
        else:
            (self.study.path / JOBS_FILE).unlink(missing_ok=True)

    def _file(self, trial: str, suffix: str) -> Path:
        return self.files / f"{trial}.{suffix}"


def refuse_queued_jobs(study: RunFolder) -> None:
    """For a study that is continued without `study.slurm`. Where there is no SLURM, it has been moved."""
    if jobs := study.read(JOBS_FILE).get("jobs"):
        if shutil.which("squeue") and _queue({job for job, _ in jobs.values()}):
            raise InputError(f"{study.path} has jobs in SLURM's queue. Give study.slurm again, or cancel them.")
        (study.path / JOBS_FILE).unlink()


def _queue(names: set[str]) -> list[list[str]]:
    """The name and the place of each that waits or runs. submitit asks `sacct`, which a cluster may lack."""
    if not names:
        return []
    command = ["squeue", "--noheader", "--all", "--array", f"--name={','.join(sorted(names))}", "--format=%j %K"]
    unfiltered = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    patiently = Retrying(
        retry=retry_if_exception_type(subprocess.CalledProcessError),
        wait=wait_exponential(max=_POLL_SECONDS[1]),
        stop=stop_after_delay(_SILENCE_SECONDS),
        before_sleep=lambda _: log.warning("squeue failed, and will be asked again."),
        reraise=True,
    )
    try:
        answer = patiently(subprocess.run, command, env=unfiltered, capture_output=True, text=True, check=True)
    except subprocess.CalledProcessError as error:
        raise RunError(f"squeue fails: {error.stderr.strip()}. The jobs go on.") from None
    return [line.strip().rsplit(" ", 1) for line in answer.stdout.splitlines()]


def _last_saved(trial: Trial) -> float:
    return max((file.stat().st_mtime for file in trial.folder.path.glob("checkpoints/**/*.*")), default=0)
