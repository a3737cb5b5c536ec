"""A user's script: do everything remotely and locally, and print the largest difference of each.

usage: remote_client.py MODEL PAIRS. It is run where circuit_plugin is installed from a wheel.
"""

import json
import sys
from pathlib import Path

import numpy as np
from my_metrics import answer_probability

import circuit_plugin as cp

RUNS = {
    "eap": {"per_pair": True},
    "eap-ig": {"positions": "token"},
    "gim": {},
    "hisp": {"ablation": "mean"},
    "exact": {"granularity": "head", "ablation": "zero"},
    "acdc": {"tau": 0.02, "order": "random"},
    "eap-acdc": {"keep": 40},
    # Over hundreds of steps, training magnifies rounding. A change of batch size does the same locally.
    "learned": {"effort": 0.1, "metric": answer_probability},
    "edge-pruning": {"steps": 150, "edges": 100},
    "subnetwork-probing": {"steps": 20, "ablation": "position-mean"},
}


def everything(model, task, folder):
    rankings = {method: cp.discover(model, task, method, **options) for method, options in RUNS.items()}
    found = {method: ranking.scores for method, ranking in rankings.items()}
    results = cp.evaluate(model, task, [rankings["eap"].top(40), rankings["acdc"].circuit], metric=answer_probability)
    cache = cp.record_activations(model, task, folder)
    prompt = model.tokenizer(task[0].clean).input_ids
    account = cp.explain(model, task, rankings["eap"].top(10))
    return found | {
        "patch map": np.array(list(cp.patch_map(model, task, "heads").values())),
        "explain": np.array([[node.direct_effect, node.total_effect, len(node.roles)] for node in account.values()]),
        "neurons": np.array(list(cp.neurons(model).rank(task, "relp").top(10).effects.values())),
        "each pair": rankings["eap"].pair_scores,
        "evaluate": np.array([[result.pair_metric, result.pair_kl] for result in results]),
        "check": np.array(cp.check(model, task).behaviour.gap_interval),
        "activations": np.concatenate(list(cache[[model.tokenizer.bos_token_id, *prompt]].values()), axis=1),
    }


name, task = sys.argv[1], cp.load_task(sys.argv[2])
remote = cp.load(name, remote=True)
there, here = everything(remote, task, "there"), everything(cp.load(name), task, "here")
facts = {"devices": list({str(x.device) for x in remote.module.parameters()}), "package": str(Path(cp.__file__).parent)}
print(json.dumps({"differences": {key: float(np.abs(there[key] - here[key]).max()) for key in here}, **facts}))
