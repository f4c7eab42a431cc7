"""What the commands share: settling a run, executing it here or in child processes, and reopening it."""
