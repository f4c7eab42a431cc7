"""NAS-Bench-201: one cell of six edges, each of which keeps one op."""
