"""How long a run will take, and fitting it into a time limit."""
