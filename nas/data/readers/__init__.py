"""Reading data as people have it: a reader for each form, and `root.py`, which tells the forms apart."""
