"""`python -m mlelang`."""

import sys

from mlelang.cli import main

if __name__ == "__main__":
    sys.exit(main())
