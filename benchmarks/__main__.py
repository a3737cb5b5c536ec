"""Run benchmarks, each in a process of its own so that its peak memory is its own. The last line is JSON."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from circuit_plugin.errors import InputError, choose

from .catalogue import BENCHMARKS, QUICK, run


def main(names: list[str]) -> None:
    try:
        for name in names:
            choose("benchmark", name.partition(":")[0], BENCHMARKS)
    except InputError as error:
        print(error, file=sys.stderr)
        raise SystemExit(2) from None
    figures = {}
    for name in names:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            figures[name] = pool.submit(run, name).result()
        print(name)
        for key, value in figures[name].items():
            print(f"  {key}: {json.dumps(value)}", flush=True)
    print(json.dumps(figures[names[0]] if len(names) == 1 else figures))


if __name__ == "__main__":
    main(sys.argv[1:] or QUICK)
