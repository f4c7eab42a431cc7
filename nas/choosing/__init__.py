"""Choosing a job's back end. On a card, the self-check has the last word."""

from nas.choosing.chooser import Chooser

__all__ = ["Chooser"]
