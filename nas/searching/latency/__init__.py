"""Budgets on the time that one image takes."""
