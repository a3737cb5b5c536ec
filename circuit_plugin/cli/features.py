"""`circuits features`: train SAEs, and find circuits of their features, for a task or in raw text."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from ..errors import choose
from ..files import make_folder, write_text
from . import options as o
from .feature_summary import print_behaviours, print_feature_circuit, print_fit, print_shift
from .summary import out as terminal
from .summary import print_json

app = Typer(
    help="Sparse-autoencoder features: training, circuits, SHIFT, and behaviours in raw text.", no_args_is_help=True
)

Saes = Annotated[list[str], Option(help="A folder of SAEs, or a release of sae-lens. May be repeated.")]
Layers = Annotated[list[int] | None, Option("--layer", min=0, help="Only this layer. May be repeated.")]
Ids = Annotated[list[str] | None, Option("--id", help="Only this SAE of a release. May be repeated.")]
Check = Annotated[bool, Option(help="Refuse an SAE that plainly belongs elsewhere.")]
Texts = Annotated[Path | None, Option(help="Passages: a .txt file with one on each line, or a table with `text`.")]
Annotations = Annotated[Path | None, Option(help="A table of features' labels.")]
Out = Annotated[Path, Option(help="The folder for the results.")]


@app.command()
def train(
    model: o.ModelName,
    out: Out,
    texts: Texts = None,
    layers: Layers = None,
    kind: Annotated[list[str] | None, Option(help="input, z, a, mid, m or r. Default: a, m and r.")] = None,
    features: Annotated[int, Option(min=1, help="In each SAE.")] = 1024,
    k: Annotated[int, Option(min=1, help="Active features for each token.")] = 16,
    steps: Annotated[int, Option(min=1, help="Of 512 tokens.")] = 1500,
    sampled_tokens: Annotated[
        int | None, Option(min=0, help="Of the model's own text. Default: 40,000 without --texts.")
    ] = None,
    seed: o.Seed = 0,
    revision: o.Revision = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    remote: o.Remote = False,
) -> None:
    """Train top-k SAEs for a model that has none."""
    given = dict(locals())
    import circuit_plugin as cp

    options = {name: given[name] for name in ("layers", "features", "k", "steps", "sampled_tokens", "seed")}
    cp.train_saes(cp.load(model, **o.model_options(given)), out, texts, kinds=kind or ("a", "m", "r"), **options)
    terminal.print(f"Saved in {out}", soft_wrap=True)


@app.command()
def circuit(
    model: o.ModelName,
    saes: Saes,
    task: o.TaskName,
    out: Out,
    nodes: Annotated[int, Option(min=1, help="The circuit's size, error nodes counted.")] = 200,
    threshold: Annotated[float | None, Option(help="Instead, keep each node whose effect is larger than this.")] = None,
    method: Annotated[str, Option(help="ig or attribution.")] = "ig",
    layers: Layers = None,
    ids: Ids = None,
    check: Check = True,
    texts: Texts = None,
    annotations: Annotations = None,
    train_pairs: Annotated[int, Option(min=1, help="Find the circuit on at most this many pairs.")] = 100,
    split_by: o.SplitBy = None,
    positions: o.Positions = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    metric: o.Metric = None,
    ablation: o.Ablation = None,
    column: o.Column = None,
    size: o.Size = None,
    corruption: o.Corruption = None,
    bos: o.Bos = True,
    chat: o.Chat = False,
    exact_answers: o.ExactAnswers = False,
    skip_unusable: o.SkipUnusable = False,
    revision: o.Revision = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    remote: o.Remote = False,
    memory: o.Memory = None,
) -> None:
    """Split a task, find its circuit of features on one half, and evaluate it on the other."""
    given = dict(locals())
    choose("method", method, ("ig", "attribution"))
    whole, folder = o.task_of(given), make_folder(out)
    from ..features.jobs import circuit_job
    from ..report.pages import write_feature_report
    from ..tasks.encoding import usable_task

    attached = _attach(given, whole)
    usable = usable_task(whole, attached.model.tokenizer, attached.model.module.config, positions)
    first, second = usable.split(seed=seed, by=split_by)
    options = {
        name: given[name] for name in ("nodes", "threshold", "method", "positions", "texts", "annotations", "memory")
    }
    found, evaluation = circuit_job(attached, first[:train_pairs], second, **options)
    write_feature_report(found, evaluation, folder)
    if as_json:
        print_json(evaluation)
    else:
        print_fit(attached.fit)
        print_feature_circuit(found, evaluation)
        terminal.print(f"\nSaved in {out}", soft_wrap=True)


@app.command()
def shift(
    model: o.ModelName,
    saes: Saes,
    train: Annotated[Path, Option(help="The probe's training texts: a table with `text` and `label`.")],
    test: Annotated[Path, Option(help="Held-out texts, best with a `spurious` column too.")],
    out: Out,
    balanced: Annotated[Path | None, Option(help="Other texts with both labels, for the controls.")] = None,
    automatic: Annotated[
        int | None, Option(min=1, help="Choose this many features from --balanced's spurious labels.")
    ] = None,
    probe: Annotated[
        Path | None, Option(help="Your own, as safetensors, with --site. Classes are in sorted order.")
    ] = None,
    site: Annotated[
        str | None, Option(help="Where the probe reads, such as r4. Default: the last SAE's layer.")
    ] = None,
    pooling: Annotated[str, Option(help="mean or last.")] = "mean",
    retrain: Annotated[bool, Option(help="Train the probe again after the ablation.")] = True,
    column: Annotated[list[str] | None, Option(help="ROLE=NAME, for text, label or spurious.")] = None,
    layers: Layers = None,
    ids: Ids = None,
    check: Check = True,
    annotations: Annotations = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    revision: o.Revision = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    remote: o.Remote = False,
) -> None:
    """Train a probe and write OUT/review.csv. Mark features there as `remove`, and run this again to debias it."""
    given = dict(locals())
    import circuit_plugin as cp

    columns, review = o.assignments("--column", column), make_folder(out) / "review.csv"
    known, held_out = (cp.load_labelled(path, columns) for path in (train, test))
    others = balanced and cp.load_labelled(balanced, columns)
    if automatic and not others:
        raise cp.InputError("--automatic chooses from spurious labels. Give --balanced too.")
    own = None if probe is None else cp.Probe.load(probe, site, pooling, sorted(set(known.labels)))
    job = cp.Shift(_attach(given, known), known, own, site=site, pooling=pooling, seed=seed)
    if automatic:
        selection = job.choose_by_spurious_labels(others, automatic)
    elif not (selection := job.reviewed(review, annotations=annotations)):  # type: ignore[assignment]
        from ..report.pages import write_review_page

        waiting = (
            f"Fill in the `decision` column of {review}, by hand or in {write_review_page(review)}, and run this again."
        )
        return (
            print_json({"review": str(review), "waiting": True}) if as_json else terminal.print(waiting, soft_wrap=True)
        )
    debiased = job.apply(selection, held_out, retrain=retrain, balanced=others)
    debiased.save(out / "probe.safetensors")
    report = {"removed": list(debiased.removed), **debiased.report}
    write_text(out / "report.json", json.dumps(report, indent=1))
    if as_json:
        return print_json(report)
    print_shift(report)
    return terminal.print(f"\nSaved in {out}", soft_wrap=True)


@app.command()
def behaviours(
    model: o.ModelName,
    saes: Saes,
    texts: Annotated[Path, Option(help="Passages: a .txt file with one on each line, or a table with `text`.")],
    out: Out,
    clusters: Annotated[int, Option(min=1)] = 10,
    by: Annotated[str, Option(help="attributions or activations.")] = "attributions",
    nodes: Annotated[int, Option(min=1, help="The size of each cluster's circuit.")] = 50,
    predictions: Annotated[int, Option(min=1, help="Cluster at most this many.")] = 2000,
    layers: Layers = None,
    ids: Ids = None,
    check: Check = True,
    seed: o.Seed = 0,
    revision: o.Revision = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    remote: o.Remote = False,
) -> None:
    """Cluster the next-token predictions that the model gets right, and find each cluster's circuit."""
    given = dict(locals())
    from ..features.jobs import behaviours_job

    options = {name: given[name] for name in ("clusters", "by", "nodes", "predictions", "seed")}
    print_behaviours(behaviours_job(_attach(given, texts), texts, make_folder(out) / "behaviours.json", **options))
    terminal.print(f"Saved in {out}", soft_wrap=True)


def _attach(given: dict[str, Any], prompts: Any) -> Any:
    import circuit_plugin as cp

    options = {name: given[name] for name in ("layers", "ids", "check")}
    return cp.attach_saes(cp.load(given["model"], **o.model_options(given)), given["saes"], prompts, **options)
