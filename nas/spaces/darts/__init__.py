"""The DARTS family: a normal and a reduction cell, each of whose nodes keeps two edges."""
