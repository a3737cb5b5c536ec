"""What a server adds. Start one that hosts GPT-2 on this machine, and set NDIF_HOST to it."""

import os
from functools import partial
from typing import Any

import numpy as np

import circuit_plugin as cp

from .measure import GPT2, Figures, ratio, reference_pairs


def remote() -> Figures:
    """EAP and evaluation on the reference pairs: there, in the server's type, against here in float32."""
    if "NDIF_HOST" not in os.environ:
        raise SystemExit(__doc__)
    there: Any = cp.load(GPT2, remote=True)
    here, (train, test) = cp.load(GPT2), reference_pairs()
    far, near = (cp.discover(model, train, "eap") for model in (there, here))
    figures = {"requests": there.client.requests, "megabytes_received": there.client.bytes_received / 1e6}
    results = [cp.evaluate(model, test, near.top(1000)) for model in (there, here)]
    return (
        figures
        | {
            "server_dtype": far.provenance["model"]["dtype"],
            "time_over_local": ratio(*(partial(cp.discover, model, train, "eap") for model in (there, here))),  # type: ignore[arg-type]
            "largest_error": float(np.abs(far.scores - near.scores).max()),
            "largest_score": float(np.abs(near.scores).max()),
            "share_of_top_300": len(np.intersect1d(far.order[:300], near.order[:300])) / 300,
            "metric_and_kl": [[result.metric, result.kl] for result in results],
        }
    )
