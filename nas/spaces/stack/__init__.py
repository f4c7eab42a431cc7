"""Stacks: a stem that whitens, and a chain of stages whose ops and sizes are chosen."""
