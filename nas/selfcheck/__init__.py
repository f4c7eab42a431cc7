"""On a card, each back end proves itself in a child process, on the run's own work, before a run trusts it."""
