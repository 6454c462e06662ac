"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from tests.programs import killing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=200, help="for each way of saving")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

rng, any_differ = random.Random(args.seed), False
with tempfile.TemporaryDirectory() as temporary:
    expected = killing.unbroken(Path(temporary) / "whole")
    print()
    for name, flags in [("foreground", []), ("background", ["--background"])]:
        kills = runs = differing = 0
        while kills < args.kills:
            folder = Path(temporary) / f"{name}-{runs}"
            left, hits = killing.with_kills(folder, flags, rng, most=args.kills - kills)
            kills, runs, differing = kills + hits, runs + 1, differing + (left != expected)
        print(f"Saving in the {name}: {kills} kills in {runs} runs, of which {differing} differ")
        any_differ |= bool(differing)
sys.exit(any_differ)
