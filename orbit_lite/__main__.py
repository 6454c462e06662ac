"""`python -m orbit_lite`."""

import sys

from orbit_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
