"""Choosing a back end: each proves itself in a child process, on the run's own work, before a run trusts it."""

from nas.selfcheck.choosing import Chooser
from nas.selfcheck.jobs import Job

__all__ = ["Chooser", "Job"]
