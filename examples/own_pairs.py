"""From a file of prompt pairs to a report, a figure and a table of edges.

python examples/own_pairs.py MODEL TASK [FOLDER]
"""

import sys

import circuit_plugin as cp


def main(name, source, folder="runs/own-pairs"):
    model, task = cp.load(name), cp.load_task(source, skip_unusable=True)
    check = cp.check(model, task)
    for row, reason in check.unusable:
        print(f"Row {row} is left out: {reason}")
    if not check.behaviour.present:
        raise SystemExit("The model does not show this behaviour, so there is no circuit to find.")

    # The order of the edges, the circuit's size and the reported figures each come from pairs of their own.
    rest, test = task.split()
    train, validation = rest.split(test=0.25)
    ranking = cp.discover(model, train, "eap-ig")
    circuit = cp.smallest_circuit(model, validation, ranking, 0.85)
    study = cp.study(model, test, ranking, circuit=circuit)

    print(study, study.save(folder), sep="\n")
    circuit.save(f"{folder}/circuit.json")
    cp.draw(study, f"{folder}/circuit.svg")
    cp.export(circuit, f"{folder}/edges.csv")


if __name__ == "__main__":
    main(*sys.argv[1:])
