"""Train SAEs on a model's last two layers, and find a task's circuit of their features (Marks et al., 2024).

python examples/feature_circuit.py MODEL [TASK] [FOLDER]        # a folder for each model: its SAEs are reused
"""

import sys
from pathlib import Path

import circuit_plugin as cp


def main(name, source="agreement", folder="runs/feature-circuit"):
    model, saes = cp.load(name), Path(folder, "saes")
    train, test = cp.load_task(source).split()
    if not saes.exists():
        layers = range(model.graph.n_layers)[-2:]
        cp.train_saes(model, saes, train, layers=layers, sampled_tokens=40_000)
    features = cp.attach_saes(model, saes, train)
    print(features)

    circuit = features.rank(train[:100]).top(50)
    circuit = features.describe(features.connect(train[:100], circuit), train)
    print(features.evaluate(test, circuit))
    circuit.save(f"{folder}/circuit.json")
    cp.draw(circuit, f"{folder}/circuit.svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
