"""Attribution graphs the slow, obvious way: autograd through the plain model, with hooks that freeze it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

import slow


def write_transcoders(folder, model, kind="relu", hooks=("mlp.hook_in", "hook_mlp_out"), seed=0):
    """Random ones in circuit-tracer's files. `kind` is "relu", "jump", "topk", "skip" or "cross". Gives the tensors."""
    generator, layers, width = (
        torch.Generator().manual_seed(seed),
        model.graph.n_layers,
        model.module.config.hidden_size,
    )

    def drawn(*shape, size=0.2):
        return size * torch.randn(shape, generator=generator)

    Path(folder).mkdir(exist_ok=True)
    every = []
    for layer in range(layers):
        own = {"W_enc": drawn(12, width), "b_enc": drawn(12) - 0.5, "b_dec": drawn(width, size=0.05)}
        own["W_dec"] = drawn(12, layers - layer, width, size=0.1) if kind == "cross" else drawn(12, width, size=0.1)
        own |= {"activation_function.threshold": drawn(12).abs()} if kind == "jump" else {}
        own |= {"W_skip": drawn(width, width, size=0.05)} if kind == "skip" else {}
        if kind == "cross":
            save_file({f"{x}_{layer}": own[x] for x in own if x != "W_dec"}, folder / f"W_enc_{layer}.safetensors")
            save_file({f"W_dec_{layer}": own["W_dec"]}, folder / f"W_dec_{layer}.safetensors")
        else:
            save_file(own, folder / f"layer_{layer}.safetensors")
        every.append(own)
    config = f"model_kind: {'cross_layer_transcoder' if kind == 'cross' else 'transcoder_set'}\n"
    config += f"feature_input_hook: {hooks[0]}\nfeature_output_hook: {hooks[1]}\n"
    (folder / "config.yaml").write_text(config + "activation: topk\nk: 3\n" * (kind == "topk"))
    return every


class FrozenSoftmax(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.detach() if func is torch.nn.functional.softmax else result


def with_scale_held(norm, inputs, output):
    x, is_layer_norm = inputs[0], isinstance(norm, torch.nn.LayerNorm)
    x = x - x.mean(-1, keepdim=True) if is_layer_norm else x
    scaled = (
        x * (x.square().mean(-1, keepdim=True) + (getattr(norm, "eps", None) or norm.variance_epsilon)).rsqrt().detach()
    )
    return output.detach() + (scaled - scaled.detach()) * (norm.weight + ("Gemma" in type(norm).__name__))


def edges(model, module, ids, tensors, kind, hooks, logits):
    """{(source, target): weight}. `module` is a copy of the model's, which this spoils."""
    layout, reads, outputs = model.architecture, {}, {}
    module.set_attn_implementation("eager")
    for part in module.modules():
        if "Norm" in type(part).__name__:
            part.register_forward_hook(with_scale_held)
    for layer, block in enumerate(module.get_submodule(layout.blocks)):
        first, norm = block.get_submodule(layout.mlp[0]), layout.mlp_norm or layout.attention_norm
        reader = block.get_submodule(norm) if hooks[0] == "hook_resid_mid" and norm else first
        reader.register_forward_pre_hook(lambda _, x, layer=layer: reads.update({layer: x[0].reshape(len(ids), -1)}))
        is_own = hooks[1] == "mlp.hook_out"
        factor = 1 if is_own else model.layout["mlp"]["multiplier"]

        def freeze(_, __, y, layer=layer, factor=factor):
            skip = reads[layer] @ tensors[layer]["W_skip"].T if kind == "skip" else torch.zeros(())
            outputs[layer] = (factor * y.reshape(len(ids), -1) - skip).detach().requires_grad_()
            return ((outputs[layer] + skip) / factor).view_as(y)

        block.get_submodule(layout.mlp[-1] if is_own else layout.mlp_post_norm or layout.mlp[-1]).register_forward_hook(
            freeze
        )
    embedded, normed = [], []
    module.get_input_embeddings().register_forward_hook(lambda _, __, y: embedded.append(y))
    module.get_output_embeddings().register_forward_hook(lambda _, __, y: normed.append(y[0, -1]))
    with FrozenSoftmax():
        module(torch.tensor([ids]))

    targets = {f"logit.{token}": normed[0][token] - normed[0].mean() for token in logits}
    writes = {f"input@{at}": [(None, at, embedded[0][0, at])] for at in range(len(ids))}
    left = [outputs[layer].detach() - own["b_dec"] for layer, own in enumerate(tensors)]
    for layer, own in enumerate(tensors):
        before = reads[layer] @ own["W_enc"].T + own["b_enc"]
        active = (
            before >= before.topk(3).values[:, -1:]
            if kind == "topk"
            else before > own.get("activation_function.threshold", 0)
        )
        for at, feature in active[1:].nonzero().tolist():
            name, at = f"m{layer}.f{feature}@{at + 1}", at + 1
            targets[name], decoders = before[at, feature], own["W_dec"][feature].view(-1, left[0].shape[1])
            writes[name] = [(later, at, before[at, feature].detach() * x) for later, x in enumerate(decoders, layer)]
            for later, _, vector in writes[name]:
                left[later][at] -= vector
        writes |= {f"m{layer}.error@{at}": [(layer, at, left[layer][at])] for at in range(1, len(ids))}
    found = {}
    for target, value in targets.items():
        at_input, *at_mlps = torch.autograd.grad(
            value, [embedded[0], *outputs.values()], retain_graph=True, materialize_grads=True
        )
        for source, parts in writes.items():
            found[source, target] = sum(
                float((at_input[0] if x is None else at_mlps[x])[at] @ vector.detach()) for x, at, vector in parts
            )
    return found


def with_neuron(model, ids, layer, neuron, position, value):
    """The last logits, with one neuron of a Llama set by a plain hook."""

    def hook(_, inputs):
        inputs[0][:, position, neuron] = value

    with model.module.model.layers[layer].mlp.down_proj.register_forward_pre_hook(hook):
        return slow.run(model, ids)[0][-1]
