#!/usr/bin/env python3
"""Draw a genotype's cells. The same as `nas render`."""

import sys

from nas.cli import main

if __name__ == "__main__":
    main(["render", *sys.argv[1:]])
