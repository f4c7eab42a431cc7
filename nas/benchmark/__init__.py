"""Timing the product against the textbook baseline."""
