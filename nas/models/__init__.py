"""The supernet, the derived and hand-designed networks, and their cost."""
