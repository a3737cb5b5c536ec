"""The benchmarks by name."""

import json
from importlib import import_module
from typing import Any

# Each is the function of that name in the module given here.
BENCHMARKS = {
    **dict.fromkeys(["speed", "growth", "mask-step", "bfloat16", "streaming", "lengths", "unequal"], "speed"),
    "survey": "survey",
    "auto-circuit": "peer",
    **dict.fromkeys(["methods", "default-method", "unrelated", "spans", "facts"], "quality"),
    **dict.fromkeys(["audit", "audit-memory", "sensor", "drift"], "audits"),
    "remote": "remote",
    **dict.fromkeys(["feature-circuits", "feature-speed", "behaviours"], "features"),
    "shift": "shift",
    "report": "reports",
    **dict.fromkeys(["patch-map", "explain", "induction"], "explaining"),
    **dict.fromkeys(["relp", "neurons", "graph"], "graphs"),
    "gpu": "gpu",
    "scale": "scale",
}
QUICK = ["speed", "growth", "mask-step", "lengths"]


def run(name: str) -> dict[str, Any]:
    """`name` may go on with arguments, as in "methods:ioi:learned"."""
    from .measure import peak_gigabytes

    name, *arguments = name.split(":")
    benchmark = getattr(import_module(f".{BENCHMARKS[name]}", __package__), name.replace("-", "_"))
    figures = benchmark(*arguments) | {"peak_GB": peak_gigabytes()}
    return json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
