"""`circuits features`: train SAEs, and find circuits of their features, for a task or in raw text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import circuit_plugin as cp

from ..errors import choose
from ..files import write_text
from . import options as o
from .feature_summary import print_behaviours, print_feature_circuit, print_fit, print_shift
from .run_folder import CIRCUIT_FILES, RunFolder, alone_in, experiment_settings, file_digest, model_settings
from .summary import out as terminal
from .summary import print_json

app = Typer(
    help="Sparse-autoencoder features: training, circuits, SHIFT, and behaviours in raw text.", no_args_is_help=True
)

Layers = Annotated[list[int] | None, Option("--layer", min=0, help="Only this layer. May be repeated.")]
TEXTS = Option(help="Passages: a .txt file with one on each line, or a table with `text`.")
Texts = Annotated[Path | None, TEXTS]
Annotations = Annotated[Path | None, Option(help="A table of features' labels.")]
Out = Annotated[Path, Option(help="The folder for the results.")]


@dataclass(frozen=True)
class SaeOptions:
    saes: Annotated[
        list[str], Option(help="A folder of SAEs or a release of sae-lens, which may be repeated; or `neurons`.")
    ]
    layers: Layers = None
    ids: Annotated[list[str] | None, Option("--id", help="Only this SAE of a release. May be repeated.")] = None
    check: Annotated[bool, Option(help="Refuse an SAE that plainly belongs elsewhere.")] = True

    def attach(self, model: cp.Model, prompts: Any) -> cp.FeatureModel:
        if self.saes == ["neurons"]:
            return cp.neurons(model, self.layers)
        return cp.attach_saes(model, self.saes, prompts, layers=self.layers, ids=self.ids, check=self.check)


@app.command()
@o.grouped
def train(
    *,
    model: o.ModelName,
    out: Out,
    texts: Texts = None,
    layers: Layers = None,
    kind: Annotated[list[str] | None, Option(help="input, z, a, mid, m, r or transcoder. Default: a, m and r.")] = None,
    features: Annotated[int, Option(min=1, help="In each SAE.")] = 1024,
    k: Annotated[int, Option(min=1, help="Active features for each token.")] = 16,
    steps: Annotated[int, Option(min=1, help="Of 512 tokens.")] = 1500,
    sampled_tokens: Annotated[
        int | None, Option(min=0, help="Of the model's own text. Default: 40,000 without --texts.")
    ] = None,
    seed: o.Seed = 0,
    loading: o.ModelOptions,
) -> None:
    """Train top-k SAEs for a model that has none."""
    options: dict[str, Any] = {"features": features, "k": k, "steps": steps, "sampled_tokens": sampled_tokens}
    options |= {"layers": layers, "kinds": kind or ("a", "m", "r"), "seed": seed}
    with alone_in(out):
        cp.train_saes(loading.load(model), out, texts, **options)
    terminal.print(f"Saved in {out}", soft_wrap=True)


@app.command()
@o.grouped
def circuit(
    *,
    model: o.ModelName,
    attaching: SaeOptions,
    task: o.TaskName,
    out: Out,
    nodes: Annotated[int, Option(min=1, help="The circuit's size, error nodes counted.")] = 200,
    threshold: Annotated[float | None, Option(help="Instead, keep each node whose effect is larger than this.")] = None,
    method: Annotated[str, Option(help="ig, attribution, relp or gim.")] = "ig",
    texts: Texts = None,
    annotations: Annotations = None,
    train_pairs: Annotated[int, Option(min=1, help="Find the circuit on at most this many pairs.")] = 100,
    split_by: o.SplitBy = None,
    positions: o.Positions = None,
    force: o.Force = False,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    loading: o.ModelOptions,
    memory: o.Memory = None,
) -> None:
    """Split a task, find its circuit of features on one half, and evaluate it on the other."""
    choose("method", method, ("ig", "attribution", "relp", "gim"))
    whole = reading.load(task)
    with alone_in(out):
        from ..features.jobs import circuit_job
        from ..report.pages import write_feature_report
        from ..tasks.encoding import checked_task

        attached = attaching.attach(loading.load(model), whole)
        whole = checked_task(whole, attached.model.tokenizer, attached.model.module.config, positions)
        first, second = whole.split(seed=reading.seed or 0, by=split_by)
        options: dict[str, Any] = {"nodes": nodes, "threshold": threshold, "method": method, "positions": positions}
        settings = experiment_settings(attached.experiment(first[:train_pairs], positions=positions).provenance())
        settings |= {"test pairs": attached.experiment(second).data_digest(), "SAEs": attached.digest, **options}
        settings |= {"texts": file_digest(texts), "annotations": file_digest(annotations)}
        run = RunFolder(out, CIRCUIT_FILES, settings, force)
        options |= {"texts": texts, "annotations": annotations, "memory": memory}
        found, evaluation = circuit_job(attached, first[:train_pairs], second, **options)
        write_feature_report(found, evaluation, run.work)
        run.publish()
    if as_json:
        print_json(evaluation)
    else:
        print_fit(attached.fit)
        print_feature_circuit(found, evaluation)
        terminal.print(f"\nSaved in {out}", soft_wrap=True)


@app.command()
@o.grouped
def shift(
    *,
    model: o.ModelName,
    attaching: SaeOptions,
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
    annotations: Annotations = None,
    seed: o.Seed = 0,
    force: o.Force = False,
    as_json: o.Json = False,
    loading: o.ModelOptions,
) -> None:
    """Train a probe and write OUT/review.csv. Mark features there as `remove`, and run this again to debias it."""
    columns, review = o.assignments("--column", column), out / "review.csv"
    known, held_out = (cp.load_labelled(path, columns) for path in (train, test))
    others = balanced and cp.load_labelled(balanced, columns)
    if automatic and not others:
        raise cp.InputError("--automatic chooses from spurious labels. Give --balanced too.")
    own = None if probe is None else cp.Probe.load(probe, site, pooling, sorted(set(known.labels)))
    with alone_in(out):
        attached = attaching.attach(loading.load(model), known)
        # The review is not among these: it is the user's, who is meant to change it and run this again.
        settings = model_settings(attached.model.identity()) | {
            "SAEs": attached.digest,
            "texts": [each and vars(each) for each in (known, held_out, others)],
            "probe": (file_digest(probe), site, pooling),
            "options": (automatic, retrain, seed),
        }
        run = RunFolder(out, ("probe.safetensors", "report.json"), settings, force, record="shift.run.json")
        job = cp.Shift(attached, known, own, site=site, pooling=pooling, seed=seed)
        if automatic:
            selection: Any = job.choose_by_spurious_labels(others, automatic)
        else:
            from ..report.pages import write_review_page

            selection = job.reviewed(review, annotations=annotations)
            page = write_review_page(review)
            if selection is None:
                return _ask_for_review(review, page, as_json)
        debiased = job.apply(selection, held_out, retrain=retrain, balanced=others)
        debiased.save(run.work / "probe.safetensors")
        report = {"removed": list(debiased.removed), **debiased.report}
        write_text(run.work / "report.json", json.dumps(report, indent=1))
        run.publish()
    if as_json:
        return print_json(report)
    print_shift(report)
    return terminal.print(f"\nSaved in {out}", soft_wrap=True)


def _ask_for_review(review: Path, page: Path, as_json: bool) -> None:
    if as_json:
        print_json({"review": str(review), "waiting": True})
    else:
        advice = f"Fill in the `decision` column of {review}, by hand or in {page}, and run this again."
        terminal.print(advice, soft_wrap=True)


@app.command()
@o.grouped
def behaviours(
    *,
    model: o.ModelName,
    attaching: SaeOptions,
    texts: Annotated[Path, TEXTS],
    out: Out,
    clusters: Annotated[int, Option(min=1)] = 10,
    by: Annotated[str, Option(help="attributions or activations.")] = "attributions",
    nodes: Annotated[int, Option(min=1, help="The size of each cluster's circuit.")] = 50,
    predictions: Annotated[int, Option(min=1, help="Cluster at most this many.")] = 2000,
    seed: o.Seed = 0,
    force: o.Force = False,
    loading: o.ModelOptions,
) -> None:
    """Cluster the next-token predictions that the model gets right, and find each cluster's circuit."""
    from ..features.jobs import behaviours_job

    options: dict[str, Any] = {"clusters": clusters, "by": by, "nodes": nodes, "predictions": predictions, "seed": seed}
    with alone_in(out):
        attached = attaching.attach(loading.load(model), texts)
        settings = model_settings(attached.model.identity()) | {"SAEs": attached.digest, "texts": file_digest(texts)}
        run = RunFolder(out, ("behaviours.json",), settings | {"options": options}, force, record="behaviours.run.json")
        found = behaviours_job(attached, texts, run.work / "behaviours.json", **options)
        run.publish()
    print_behaviours(found)
    terminal.print(f"Saved in {out}", soft_wrap=True)
