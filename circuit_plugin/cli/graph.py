"""`circuits graph`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import circuit_plugin as cp

from . import options as o
from .run_folder import RunFolder, alone_in, file_digest, model_settings
from .summary import out as terminal
from .summary import print_facts, print_json

FILES = ("graph.safetensors", "neuronpedia.json", "report.html")


@o.grouped
def graph(
    *,
    model: o.ModelName,
    prompt: Annotated[str, Option(help="The text whose next token is explained.")],
    out: Annotated[Path, Option(help="The folder for the graph and its page. A groups.json there is used.")],
    transcoders: Annotated[str | None, Option(help="A folder, a hub name or a release. Default: neurons.")] = None,
    chat: Annotated[bool, Option(help="Give the prompt as a user's message.")] = False,
    logit: Annotated[
        list[str] | None, Option(help="A token to explain. May be repeated. Default: the likeliest.")
    ] = None,
    against: Annotated[str | None, Option(help="Explain one --logit less this token's.")] = None,
    max_nodes: Annotated[int | None, Option(min=1, help="Default: 1,000 neurons, or 7,500 features.")] = None,
    texts: Annotated[Path | None, Option(help="Passages in which to show where features fire.")] = None,
    check: Annotated[bool, Option(help="Refuse transcoders that plainly belong elsewhere.")] = True,
    force: o.Force = False,
    as_json: o.Json = False,
    loading: o.ModelOptions,
) -> None:
    """Draw the attribution graph of one prompt, over neurons or transcoders' features."""
    options: dict[str, Any] = {"transcoders": transcoders, "logits": logit, "against": against, "max_nodes": max_nodes}
    settings = {"prompt": (prompt, chat), "texts": file_digest(texts), "options": options}
    with alone_in(out):
        loaded = loading.load(model)
        run = RunFolder(out, FILES, model_settings(loaded.identity()) | settings, force)
        found = cp.attribution_graph(
            loaded, [{"role": "user", "content": prompt}] if chat else prompt, check=check, **options
        )
        found = found.with_groups(out / "groups.json") if (out / "groups.json").exists() else found
        found = found.describe(texts)
        found.save(run.work / FILES[0])
        for name in FILES[1:]:
            cp.export(found, run.work / name)
        run.publish()
    figures = {name: getattr(found, name) for name in ("replacement", "completeness", "predicted")}
    if as_json:
        return print_json(figures | {"nodes": len(found.nodes), "edges": len(found.edges), "out": str(out)})
    cards = found.details["cards"]
    print_facts({"Graph": repr(found), "Logits": ", ".join(map(repr, found.details["logits"].values()))})
    terminal.print(
        "\nThe strongest nodes, with their effect on the first logit and the tokens that they promote", style="bold"
    )
    tokens = {name: ", ".join(map(repr, cards[name.partition("@")[0]]["promotes"][:4])) for name in found.strongest(10)}
    print_facts({f"  {name}": f"{found.effects[found.numbers[name]]:+.2f}  {text}" for name, text in tokens.items()})
    return terminal.print(f"\nSaved in {out}. The page is {out / 'report.html'}", soft_wrap=True)
