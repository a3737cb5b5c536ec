"""Record, attribute and patch: the only code that runs the model.

It runs the user's own model inside nnsight traces and holds no copy of a forward pass. Work that treats
each token alone (norms, projections, MLPs) is done on a flat list of just the tokens that need it.
Attention proper is left to the model: it is handed q, k and v, and the heads' outputs are read back.

This package, and each piece of work (see runner/worker.py), is sent as source to servers that have only torch, numpy,
transformers, nnsight and what those need. So it uses no dataclass, named tuple, wrapping decorator, bare
`super()`, type parameter or import inside a function, and it imports names rather than modules from the rest of the
project. It keeps `from __future__ import annotations`, since sending a function evaluates its annotations.
"""
