"""Runs the `llamacy` command for `python -m llamacy`."""

import sys

from llamacy.cli import main

sys.exit(main())
