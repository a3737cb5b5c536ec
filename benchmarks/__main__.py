"""Run benchmarks, each in a process of its own so that its peak memory is its own. The last line is JSON."""

import json
from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from circuit_plugin.errors import InputError, choose, whole_number

from .catalogue import BENCHMARKS, QUICK, run
from .processes import in_new_process
from .revision import Revision, numbers


def compared(name: str, revision: Revision, rounds: int) -> dict[str, Any]:
    """Each number here and at the revision, as medians of runs that take turns."""
    runs = [(numbers(in_new_process(run, name)), numbers(revision.run(name))) for _ in range(rounds)]
    figures = {}
    for key in [key for key in runs[0][0] if key in runs[0][1]]:
        here, there = (median(both[side][key] for both in runs) for side in (0, 1))
        figures[key] = {"here": here, "there": there, "ratio": round(here / there, 3) if there else None}
    return figures


def main(names: list[str], against: str | None, rounds: int) -> None:
    for name in names:
        choose("benchmark", name.partition(":")[0], BENCHMARKS)
    whole_number("rounds", rounds)
    figures = {}
    with TemporaryDirectory() as folder:
        revision = None if against is None else Revision(against, Path(folder))
        for name in names:
            figures[name] = compared(name, revision, rounds) if revision else in_new_process(run, name)
            print(name)
            for key, value in figures[name].items():
                print(f"  {key}: {json.dumps(value)}", flush=True)
    print(json.dumps(figures[names[0]] if len(names) == 1 else figures))


if __name__ == "__main__":
    parser = ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=QUICK, help=", ".join(BENCHMARKS))
    parser.add_argument("--against", metavar="REVISION", help="Also run them at this git revision, and give ratios.")
    parser.add_argument("--rounds", type=int, default=1, help="With --against: how often each side is run.")
    try:
        main(**vars(parser.parse_args()))
    except InputError as error:
        parser.exit(2, f"{error}\n")
