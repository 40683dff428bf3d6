"""`python -m inferd` is `infer-ctl`, for where that command is not on the path."""

import sys

from inferd.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
