"""Run benchmarks, each in a process of its own so that its peak memory is its own. The last line is JSON."""

import json
import sys

from circuit_plugin.errors import InputError, choose

from .catalogue import BENCHMARKS, QUICK, run
from .processes import in_new_process


def main(names: list[str]) -> None:
    try:
        for name in names:
            choose("benchmark", name.partition(":")[0], BENCHMARKS)
    except InputError as error:
        print(error, file=sys.stderr)
        raise SystemExit(2) from None
    figures = {}
    for name in names:
        figures[name] = in_new_process(run, name)
        print(name)
        for key, value in figures[name].items():
            print(f"  {key}: {json.dumps(value)}", flush=True)
    print(json.dumps(figures[names[0]] if len(names) == 1 else figures))


if __name__ == "__main__":
    main(sys.argv[1:] or QUICK)
