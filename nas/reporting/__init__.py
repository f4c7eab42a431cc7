"""Diagrams, plots and the HTML page, from a run folder's files alone."""
