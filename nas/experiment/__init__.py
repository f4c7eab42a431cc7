"""A run from top to bottom, in `pipeline.py`. Studies and deadlines."""
