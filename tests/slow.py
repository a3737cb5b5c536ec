"""A slow, obvious patcher that shares no code with the engine.

It takes one prompt at a time through the plain Hugging Face model, with torch hooks. It knows nothing of
weight layouts but the order of a fused projection's outputs: every q, k and v input gets a call of the
whole projection, and every head a call of the whole output projection.
"""

import re
from functools import partial

import torch

from circuit_plugin.tasks.alignment import align


def run(model, ids, weight=None, ablated=None, idle=(), gradients=False):
    """Logits at every position, and each sender's output.

    `weight(sender, receiver)` is the share of the sender's own output that an edge carries, as a number or
    as [position, 1]. The rest comes from `ablated`, as does all that the `idle` senders send.
    """
    hf, layout, graph = model.module, model.architecture, model.graph
    scale = model.layout["mlp"]["multiplier"]
    outputs, seen, busy = {}, {}, []
    weight = weight and (lambda sender, receiver, own=weight: 0 if sender in idle else own(sender, receiver))

    def quietly(module, x):
        busy.append(module)
        result = module(x)
        busy.pop()
        return result

    # Gemma 4 rescales its stream after each block. Outputs are noted as if it did not.
    units = [1.0]
    for block in hf.get_submodule(layout.blocks):
        units.append(units[-1] * float(getattr(block, "layer_scalar", 1)))

    def read(receiver, residual):
        unit = units[-1 if receiver == "logits" else int(re.search(r"\d+", receiver)[0])]
        x = residual.reshape(1, len(ids), -1)
        for sender, output in outputs.items():
            if (
                weight is not None
                and sender in graph.senders
                and graph.senders.index(sender) < graph.n_read[graph.receivers.index(receiver)]
            ):
                x = x - (1 - weight(sender, receiver)) * (output - ablated[sender]) * unit
        return x.reshape(residual.shape)

    hooks = []

    def before(module, function):
        hooks.append(module.register_forward_pre_hook(lambda _, args: None if busy else function(args[0])))

    def after(module, function):
        hooks.append(module.register_forward_hook(lambda _, args, out: None if busy else function(args[0], out)))

    def add_gemma4_mlp(index, block):
        """All that follows attention reads the stream. So attention's output is changed, and then changed back."""

        def own_embedding(_, args):
            outputs[f"own {index}"] = (own := args[1])[0]
            if weight is not None:
                own = own - (1 - weight("input", f"m{index}")) * (own - ablated[f"own {index}"])
            return args[0], own

        def attended(_, added):
            seen["true"] = seen["residual"] + added
            seen["read"] = read(f"m{index}", seen["true"])
            return seen["read"] - seen["residual"]

        def ended(_, y):
            added = y / block.layer_scalar - seen["read"]
            outputs[f"m{index}"] = added[0] / units[index]
            return (seen["true"] + added) * block.layer_scalar

        if hasattr(block, "per_layer_input_gate"):
            hooks.append(block.register_forward_pre_hook(own_embedding))
        after(block.post_attention_layernorm, attended)
        after(block, ended)

    def add_layer(index, block):
        norm = block.get_submodule(layout.attention_norm) if layout.attention_norm else torch.nn.Identity()
        out = block.get_submodule(layout.other_attention_out if hasattr(block, "linear_attn") else layout.attention_out)
        owner = "h" if graph.n_kv_heads == graph.n_heads else "kv"
        inputs = [f"a{index}.h{head}<q>" for head in range(graph.n_heads)]
        inputs += [f"a{index}.{owner}{head}<{kind}>" for kind in "kv" for head in range(graph.n_kv_heads)]
        if layout.qkv_layout == "interleaved":
            size, inputs = graph.n_heads // graph.n_kv_heads, []
            for group in range(graph.n_kv_heads):
                inputs += [f"a{index}.h{group * size + head}<q>" for head in range(size)]
                inputs += [f"a{index}.{owner}{group}<{kind}>" for kind in "kv"]
        if layout.attention_inputs == "projection":
            inputs = [f"a{index}<{kind}>" for kind in "qkv"]

        def note_residual(x):
            seen["residual"] = x
            outputs.setdefault("input", x[0])

        before(block.get_submodule(layout.attention_norm or layout.qkv[0]), note_residual)
        kinds = ["qkv"] if len(layout.qkv) == 1 else "qkv"
        if layout.attention_inputs == "layer":
            before(norm, lambda x: read(f"a{index}", x))
        for path, kind in zip(layout.projections, kinds, strict=False):
            mine = [name for name in inputs if name[-2] in kind]

            def project(_, __, projection=block.get_submodule(path), mine=mine):  # noqa: B008
                whole = [quietly(projection, quietly(norm, read(name, seen["residual"]))) for name in mine]
                return torch.cat([each.chunk(len(mine), -1)[slot] for slot, each in enumerate(whole)], -1)

            after(block.get_submodule(path), project)

        def split_heads(z, total):
            owners = torch.arange(z.shape[-1]) // (z.shape[-1] // graph.n_heads)
            factor = scale
            if layout.attention_post_norm:
                post = block.get_submodule(layout.attention_post_norm)  # An RMS norm: Gemma's keeps its gain less 1.
                gain, epsilon = (
                    ((not layout.gemma4) + post.weight, post.eps)
                    if hasattr(post, "eps")
                    else (post.weight, post.variance_epsilon)
                )
                factor = gain * (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
            for head in range(graph.n_heads):
                own = quietly(out, z * (owners == head)) - quietly(out, 0 * z)
                outputs[f"a{index}.h{head}"] = (own * factor)[0] / units[index]

        after(out, split_heads)
        if layout.gemma4:
            return add_gemma4_mlp(index, block)
        first, last = (block.get_submodule(path) for path in (layout.mlp[0], layout.mlp_post_norm or layout.mlp[-1]))
        if layout.mlp_norm:
            before(block.get_submodule(layout.mlp_norm), lambda x: read(f"m{index}", x))
        elif not layout.attention_norm:
            before(first, lambda x: read(f"m{index}", x))
        else:
            before(first, lambda _: quietly(norm, read(f"m{index}", seen["residual"])))
        after(
            last,
            lambda _, y: outputs.update(
                {f"m{index}": (y[0] if isinstance(y, tuple) else y).reshape(len(ids), -1) * scale}
            ),
        )

    for index, block in enumerate(hf.get_submodule(layout.blocks)):
        add_layer(index, block)
    before(hf.get_submodule(layout.final_norm), lambda x: read("logits", x))
    try:
        with torch.set_grad_enabled(gradients):
            return hf(torch.tensor([ids]), use_cache=False).logits[0], outputs
    finally:
        for hook in hooks:
            hook.remove()


def ids(model, text):
    return [model.tokenizer.bos_token_id, *model.tokenizer(text, add_special_tokens=False).input_ids]


def plain_logits(model, text):
    with torch.no_grad():
        return model.module(torch.tensor([ids(model, text)]), use_cache=False).logits[0, -1]


def logit_diff(model, pair, logits):
    right, wrong = (ids(model, answer[0])[1] for answer in (pair.answer, pair.wrong_answer))
    return float(logits[right] - logits[wrong])


def ablated_outputs(model, task, pair, ablation):
    if ablation == "corrupted":
        clean, corrupted = ids(model, pair.clean), ids(model, pair.corrupted)
        aligned = slice(None) if len(clean) == len(corrupted) else align(clean, corrupted)
        return {name: output[aligned] for name, output in run(model, corrupted)[1].items()}
    runs = [run(model, ids(model, each.clean))[1] for each in task]
    length = len(ids(model, pair.clean))

    own = run(model, ids(model, pair.clean))[1]

    def average(name):
        if ablation == "zero":
            return 0 * own[name]
        if ablation == "position-mean":
            rows = [torch.stack([each[name][at] for each in runs if len(each[name]) > at]) for at in range(1, length)]
        else:
            rows = [torch.cat([each[name][1:] for each in runs])] * (length - 1)
        return torch.stack([own[name][0], *(row.mean(0) for row in rows)])  # The first token stays the model's.

    return {name: average(name) for name in runs[0]}


def unreached(graph, weight):
    """The senders that no path of edges with any weight leads to from the input."""
    reached = {"input"}
    for number, receiver in enumerate(graph.receivers):
        if any(sender in reached and weight(sender, receiver) for sender in graph.senders[: graph.n_read[number]]):
            reached |= {graph.senders[fed] for own, fed in graph.feeding.T if own == number}
    return set(graph.senders) - reached


def measure(model, task, weight, ablation="corrupted"):
    """Each pair's logit difference and KL, with edges weighted by `weight(pair, sender, receiver)`."""
    values = []
    for pair in task:
        ablated = ablated_outputs(model, task, pair, ablation)
        of_pair = partial(weight, pair)
        unequal = ablation == "corrupted" and len(ids(model, pair.clean)) != len(ids(model, pair.corrupted))
        idle = unreached(model.graph, of_pair) if unequal else ()
        logits = run(model, ids(model, pair.clean), of_pair, ablated, idle)[0][-1]
        target = plain_logits(model, pair.clean).log_softmax(-1)
        values.append([logit_diff(model, pair, logits), float(target.exp() @ (target - logits.log_softmax(-1)))])
    return torch.tensor(values, dtype=torch.float64).T.numpy()


def measure_circuit(model, task, edges, ablation="corrupted"):
    edges = set(edges)
    return measure(model, task, lambda _, sender, receiver: float(f"{sender}->{receiver}" in edges), ablation)


def derivative(model, task, directions, step, ablation="corrupted"):
    """The central difference of the mean logit difference, as each edge's weight moves from 1 by its direction."""

    def at(size):
        return measure(model, task, lambda _, u, v: 1 + size * directions.get(f"{u}->{v}", 0), ablation)[0].mean()

    return (at(step) - at(-step)) / (2 * step)


def gradient(model, task, edge):
    """That derivative for one edge, by autograd. A step could make a router choose other experts."""
    share, total = torch.ones((), requires_grad=True), 0
    for pair in task:
        ablated = ablated_outputs(model, task, pair, "corrupted")
        weight = lambda u, v: share if f"{u}->{v}" == edge else 1  # noqa: E731
        logits = run(model, ids(model, pair.clean), weight, ablated, gradients=True)[0][-1]
        right, wrong = (ids(model, answer[0])[1] for answer in (pair.answer, pair.wrong_answer))
        total += torch.autograd.grad(logits[right] - logits[wrong], share)[0].item()
    return total / len(task)
