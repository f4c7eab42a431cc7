"""Plumbing that every layer may use. Only `tensor_files` imports torch."""
