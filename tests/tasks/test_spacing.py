"""The space between a prompt and its answer: by the text where that decides, and otherwise by the model."""

import unicodedata

import pytest

import circuit_plugin as cp
from circuit_plugin.runner import spelling
from circuit_plugin.runner.experiment import Experiment
from circuit_plugin.tasks.encoding import encode_usable
from circuit_plugin.tasks.loading import builtin_tasks

import planted
import tiny

# The answer follows the bar, spelt as it is meant.
MEANT = [
    *["gave it to| Mary", "Answer:| B", "the end|.", "It is John|'s", "It costs| $5", "It costs $|5", "well-|known"],
    *["assistant\n|Yes", "He left.| Then", "the cat sat on the mat.| then", "fruit, e.g.| apples", "They play|ing"],
    *["earlier work| [1]", "It fell (see above)| and", "Great 🙂| thanks", "¿Vienes?| ¡Sí", "Wait…| what"],
    # Numbers
    *["3 + 4 =| 7", "3+4=|7", "3 - 6 =| -3", "x = -|3", "the year 17|52", "the year| 1752", "pi is 3.|14"],
    *["1, 2, 3,| 4", "1 2 3| 4", "10 9| 8", "about 1,|000", "1403, 1447, 14|52", "We meet at 10:|30", "1.| First"],
    # Quotes and elision
    *['She said "|Yes', 'She said "no"| and', "She said 'no'| and", "the boys'| toys", "I don'|t", "Mr O'|Brien"],
    *["vont à l'|école", "Il a dit qu’|il", "alla fine dell'|anno", "Ankara'|da", "It's 'a'| or", "un po'| di"],
    *["Er sagte „|Ja", "Er sagte „Ja“| und", "He said “|Yes", "Il a dit « oui »| et"],
    # Code
    *["print(|x", 'print("|Hello', 'name = f"|Hello', '{"name":"|Ann', "d['|key", 'def f():\n    """|Return'],
    *["import os\nos.|path", "x = Console.|Write", "std::|vector", "my_|name", "x = items|[0]", "x = 1\nprint|(x)"],
    *["x = 1\nreturn| (x)", "def| __init__", "#include <|stdio", "if a <| b", "f(a,| b", "Visit www.|example"],
    *["a:b\nQ:one\nQ:|two", "p->|next"],
    # Marks
    *["भारत की राजधानी| दिल्ली", "वह गया।| फिर", "இந்தியாவின்| தலைநகர்", "বাংলাদেশের রাজধানী| ঢাকা", "ذَهَبَ| الولد", "هل ذهب؟| نعم"],
    *[unicodedata.normalize("NFD", text) for text in ("at the café| near", "Thủ đô là| Hà", "Он мой| друг")],
    # Scripts without spaces
    *[
        "東京は|日本",
        "好きな本はSF|です",
        "我喜欢NBA|比赛",
        "他说：|好",
        "答案:|北京",
        "ประเทศ|ไทย",
        "ប្រទេស|កម្ពុជា",
        "မြန်မာ|စာ",
    ],
    *["The Chinese for cat is| 猫", "The word 猫| means", "한국의 수도는| 서울", "서울|은"],
]


@pytest.mark.parametrize("meant", MEANT)
def test_an_answer_is_scored_as_it_is_meant(meant):
    prompt, answer = meant.split("|")
    tokenizer = tiny.tokenizer()
    task = cp.load_task([{"clean": prompt, "answer": answer.lstrip(" ")}])
    (example,) = encode_usable(task, tokenizer, tiny.model().config).examples
    assert tokenizer.decode(example["clean"][1:] + example["answers"][-1]) == prompt + answer


def after(ending, typed="{}", count=8, **options):
    """The planted model says " Mary", with a space, whatever the prompt ends in."""
    rows = [{"clean": f" {name} met{ending}", "answer": typed.format(name)} for name in planted.NAMES[:count]]
    return cp.load_task(rows, **{"ablation": "zero", **options})


@pytest.fixture
def asked(monkeypatch):
    """The number of prompts in each question that is put to a model."""
    sizes, score = [], spelling.plain_scores
    monkeypatch.setattr("circuit_plugin.runner.experiment._PLAIN_SCORES", {})
    monkeypatch.setattr(
        "circuit_plugin.runner.experiment.plain_scores",
        lambda worker, state: sizes.append(len(worker.examples)) or score(worker, state),
    )
    return sizes


@pytest.mark.parametrize("count", [1, 8])
def test_a_run_stops_if_the_model_finds_the_other_spelling_far_likelier(count):
    model, task = planted.model(0), after(" (", count=count)
    both = r"after '.*met \(', '(\w+)' would be scored, but the model finds ' \1' .*exact_answers=True"
    for call in (
        lambda: cp.check(model, task),
        lambda: cp.discover(model, task, "eap"),
        lambda: cp.evaluate(model, after(""), cp.Circuit.full(model), unrelated=[task]),
    ):
        with pytest.raises(cp.InputError, match=both):
            call()
    insisted, mended = (
        cp.evaluate(model, each, cp.Circuit.full(model)).model_metric
        for each in (after(" (", count=count, exact_answers=True), after(" (", " {}", count))
    )
    assert insisted < -10 and mended > -1


def test_a_minority_of_rows_that_end_otherwise_is_asked_about_by_itself():
    rows = [{"clean": pair.clean, "answer": pair.answer[0]} for pair in [*after(""), *after(" so"), *after(" (")[:3]]]
    with pytest.raises(cp.InputError, match="spaced wrongly. In row 1[789]"):
        cp.check(planted.model(0), cp.load_task(rows))


def test_the_model_is_asked_once_about_a_few_rows_and_only_where_the_text_leaves_it_open(asked):
    model = planted.model(0)
    rows = [{"clean": pair.clean, "answer": pair.answer[0].strip()} for pair in planted.task(100, 0)]
    for task in (after("", " {}"), after("\n"), after(" "), after("", "."), after(" (", metric="kl")):
        cp.evaluate(model, task, cp.Circuit.full(model))
    assert asked == []
    for _ in range(2):
        cp.evaluate(model, cp.load_task(rows, ablation="zero"), cp.Circuit.full(model))
    assert asked == [16]
    cp.evaluate(other := planted.model(1), cp.load_task(rows, ablation="zero"), cp.Circuit.full(other))
    assert asked == [16, 16]


@pytest.mark.parametrize("name", builtin_tasks())
def test_built_in_tasks_are_never_in_doubt(name):
    task = cp.load_task(name, size=4)  # Not fitted: few of its words suit this tokenizer.
    task = cp.Task(task.name, task.pairs, "log_prob", "zero", origin=task.origin)
    encoded = encode_usable(task, tiny.tokenizer(), tiny.model("llama").config)
    assert len(encoded.examples) == 4 and encoded.doubts == []


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox-parallel"])
def test_a_random_model_prefers_fewer_tokens_but_stops_nothing(family, asked):
    model, prefers_other = tiny.model(family), 0
    for name in tiny.NAMES:
        with Experiment(model, cp.load_task([{"clean": "When (", "answer": name}], ablation="zero")) as experiment:
            ((doubt,),) = experiment.encoded.doubts
            spelling.refuse_unlikely_spelling("names", [[doubt]], model.tokenizer, experiment._plain_scores)
            examples = [spelling._example(doubt, ids) for ids in (doubt.scored_ids, doubt.other_ids)]
            scored, other = experiment._plain_scores(examples)
            prefers_other += other - scored > 5
    assert len(asked) == len(tiny.NAMES) and prefers_other > 5
