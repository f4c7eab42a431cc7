#!/usr/bin/env python3
"""Train a genotype's network and test it. The same as `nas train`."""

import sys

from nas.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
