"""A stage's work, described well enough to choose its back end, or to take its step on random images."""

from nas.jobs.job import Halves, Job, Workload

__all__ = ["Halves", "Job", "Workload"]
