"""`python -m eventproc`."""

import sys

from eventproc.cli import main

if __name__ == "__main__":
    sys.exit(main())
