"""Plumbing that every layer may use. Only `tensor_files` and `generators` import torch."""
