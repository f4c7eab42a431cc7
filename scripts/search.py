#!/usr/bin/env python3
"""Search for a cell. The same as `nas search`."""

import sys

from nas.cli import main

if __name__ == "__main__":
    main(["search", *sys.argv[1:]])
