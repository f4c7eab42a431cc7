"""What a SLURM job does: one command, in a child that can save itself. It needs no torch, and so starts at once."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import DelayedSubmission


@dataclass
class Job:
    arguments: list[str]
    variables: dict[str, str]
    parent_variable: str  # tells the child our process id, so that it does not outlive us
    log: Path
    failure: Path  # gets the exit status of a command that failed, rather than being stopped
    child: int = 0

    def __call__(self) -> None:
        self.child = os.posix_spawn(
            self.arguments[0],
            self.arguments,
            os.environ | self.variables | {self.parent_variable: str(os.getpid())},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_OPEN, 2, self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666),
            ],
            setsigmask=[signal.SIGUSR1, signal.SIGUSR2],  # SLURM's warning reaches every process of the job
        )
        status = os.waitstatus_to_exitcode(os.waitpid(self.child, 0)[1])
        if status not in (0, 128 + signal.SIGTERM, -signal.SIGTERM):
            self.failure.write_text(str(status), encoding="utf-8")

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this shortly before the job's time is up, or when it is pre-empted, and then requeues it."""
        if child := self.child:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGTERM)
                os.waitpid(child, 0)
        self.child = 0
        return DelayedSubmission(self)
