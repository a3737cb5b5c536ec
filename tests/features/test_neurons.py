"""An MLP's own neurons as nodes."""

import numpy as np
import pytest

import circuit_plugin as cp

import slow
import slow_graph
import tiny


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom", "phi3", "llama"])
@pytest.mark.parametrize(("method", "of_edges"), [("attribution", "eap"), ("relp", "relp"), ("gim", "gim")])
def test_a_layers_neurons_add_up_to_its_mlp(family, method, of_edges):
    model, task = tiny.model(family), tiny.task(3)
    effects = cp.neurons(model).rank(task, method).top(1000).effects
    expected = cp.discover(model, task, of_edges).node_scores["m0"]
    assert sum(x for name, x in effects.items() if name.startswith("m0.n")) == pytest.approx(expected, abs=1e-4)


def test_neurons_are_removed_connected_described_and_evaluated():
    model, task = tiny.model("llama"), tiny.task(4)
    neurons, text = cp.neurons(model), task[0].clean
    expected = slow_graph.with_neuron(model, slow.ids(model, text), 0, 3, slice(1, None), 0.0)
    np.testing.assert_allclose(neurons.logits(text, ["m0.n3"])[-1], expected, atol=1e-5)
    ranking = neurons.rank(task)
    circuit = neurons.describe(neurons.connect(task, ranking.top(10)), task)
    assert circuit.edges and all(card.promotes for card in circuit.cards.values())
    whole = neurons.evaluate(task, ranking.top(80))
    assert whole.metric == pytest.approx(whole.model_metric, abs=1e-4) and whole.error_nodes == 0
    with pytest.raises(cp.InputError, match="mixtures of experts"):
        cp.neurons(tiny.model("mixtral"))
