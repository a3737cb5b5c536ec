"""Use a circuit in your own nnsight trace: run it alone, knock it out, and silence its strongest head.

python examples/own_trace.py MODEL [TASK]
"""

import sys

import circuit_plugin as cp


def main(name, source="ioi"):
    model = cp.load(name)
    train, test = cp.load_task(source).split()
    circuit = cp.discover(model, train[:32], "eap-ig").top(1000)
    head = next(sender for edge in circuit.edges if ".h" in (sender := edge.split("->")[0]))
    baseline = model.baseline(test[:4])

    with model.trace(baseline.clean):
        whole = model.output.logits[:, -1].save()
    with model.trace(baseline.clean):
        model.apply_circuit(circuit, baseline)
        alone = model.output.logits[:, -1].save()
    with model.trace(baseline.clean):
        model.knock_out(circuit, baseline)
        without = model.output.logits[:, -1].save()
    with model.trace(baseline.clean):
        model.node(head).output = 0
        silenced = model.output.logits[:, -1].save()

    runs = {"the model": whole, "the circuit": alone, "without the circuit": without, f"without {head}": silenced}
    likeliest = whole.argmax(-1, keepdim=True)
    print("The probability of the model's own next tokens:", model.tokenizer.batch_decode(likeliest))
    for label, logits in runs.items():
        print(f"{label:<20}", *(f"{share:.2f}" for share in logits.softmax(-1).gather(1, likeliest).flatten().tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
