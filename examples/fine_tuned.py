"""What did fine-tuning change? Compare two models' circuits, and run each in the other model.

python examples/fine_tuned.py BASE TUNED TASK
"""

import sys

import circuit_plugin as cp

METHOD, EDGES = "eap-ig", 300


def main(base_name, tuned_name, source):
    base, tuned = cp.load(base_name), cp.load(tuned_name)
    train, test = cp.load_task(source).split()
    before, after = (cp.discover(model, train, METHOD).top(EDGES) for model in (base, tuned))

    change = cp.compare(before, after)
    noise = min(cp.compare(before, each, EDGES).overlap for each in cp.resample(base, train, METHOD, repeats=3))
    print(f"The circuits overlap by {change.overlap:.2f}. Resampling the pairs alone gives {noise:.2f}.")
    print("Strongest edges gained:", *change.gained[:5])
    print("Strongest edges lost:  ", *change.lost[:5])

    rows = cp.cross_evaluate([(base, test, before), (tuned, test, after)])
    for name, (of_base, of_tuned) in zip((base_name, tuned_name), rows, strict=True):
        print(f"On {name}\n  the base model's circuit:  {of_base}\n  the tuned model's circuit: {of_tuned}")


if __name__ == "__main__":
    main(*sys.argv[1:])
