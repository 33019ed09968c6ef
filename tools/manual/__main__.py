"""Builds the manual as a web site, with the generated reference."""

import argparse
import sys
from pathlib import Path

from . import site
from .pages import ROOT

parser = argparse.ArgumentParser(prog="tools/docs", description=__doc__)
parser.add_argument(
    "output", nargs="?", type=Path, default=ROOT / "build/manual", help="the folder (default: build/manual)"
)
output = parser.parse_args().output
if not site.build(site.reference(), output):
    sys.exit(1)
print(f"Open {output / 'site/index.html'}")
