"""Alignment, answers that start alike, spans in chat, and pairs that are built from tables."""

import json
import random
from dataclasses import replace

import pytest

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.runner.experiment import Experiment
from circuit_plugin.tasks.alignment import align
from circuit_plugin.tasks.answers import deciding_tokens
from circuit_plugin.tasks.tokens import show

import planted
import slow
import tiny

FACTS = [("Mary", "park"), ("John Paul", "year"), ("Tom and Anna", "the park"), ("Kate", "the year"), ("Sam", "it")]
TEMPLATE = "When {who} met, then"
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{{ '' if enable_thinking is false else ' so' }}{% endif %}"
)


def table(**options):
    rows = [{"Who": who, "where": where} for who, where in FACTS]
    return cp.load_task(rows, **{"template": TEMPLATE, "answer": "{where}", **options})


def chat_model():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHAT
    return cp.load(tiny.module("llama"), tokenizer=tokenizer)


def text_of(model, ids):
    return "".join(show(model.tokenizer, ids))


@pytest.mark.parametrize(
    ("clean", "corrupted", "spans", "expected"),
    [
        ("abXcd", "abYZcd", [], [0, 1, 3, 4, 5]),
        ("aWXYZc", "aUVc", [], [0, 1, 1, 1, 2, 3]),
        ("aXbbYZc", "aUVWbbTc", [], [0, 3, 4, 5, 6, 6, 7]),
        ("abXYc", "abc", [], [0, 1, 1, 1, 2]),
        ("aXb", "ab", [], [0, 1, 1]),
        ("XYZ", "UVWTS", [], [0, 1, 4]),
        ("ab", "abc", [], [0, 2]),
        ("aNGc", "aGBXc", [], [0, 1, 1, 4]),
        ("aNGc", "aGBXc", [(range(1, 3), range(1, 4))], [0, 1, 3, 4]),
        ("aXYc", "aUVWc", [(range(1, 2), range(1, 3)), (range(2, 3), range(3, 4))], [0, 2, 3, 4]),
    ],
)
def test_alignment(clean, corrupted, spans, expected):
    assert align(list(clean), list(corrupted), spans) == expected


def test_any_alignment_keeps_the_prefix_the_end_and_the_order():
    rng = random.Random(0)
    for _ in range(2000):
        clean, corrupted = (rng.choices(range(3), k=rng.randint(1, 9)) for _ in "12")
        aligned = align(clean, corrupted)
        assert len(aligned) == len(clean) and aligned[-1] == len(corrupted) - 1 and min(aligned) >= 0
        assert max(aligned) == aligned[-1]
        assert all(aligned[at] == at for at in range(len(clean) - 1) if clean[: at + 1] == corrupted[: at + 1])


def test_a_written_span_aligns_with_its_counterpart():
    row = {"clean": "When Tom Mary met", "corrupted": "When Mary Sam Kate met", "span:who": "Tom Mary"}
    (example,) = Experiment(tiny.model(), cp.load_task([row])).examples
    assert example["aligned"] == [0, 1, 2, 4, 5]


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        (["NY"], ["NJ"], (["N"], ["Y"], ["J"])),
        (["46", "50", "61"], ["45", "39"], ([], ["5", "6"], ["3"])),
        (["96", "99"], ["95", "90", "12"], (["9"], ["6", "9"], ["5", "0"])),
        (["N"], ["NY"], None),
        (["NY"], ["NY"], None),
    ],
)
def test_the_deciding_token(right, wrong, expected):
    assert deciding_tokens([*map(list, right)], [*map(list, wrong)]) == expected


def test_answers_that_start_alike_are_compared_where_they_differ():
    model = tiny.model()
    row = {"clean": "When Tom met", "corrupted": "When Sam Kate met", "answer": "the park", "wrong_answer": "the year"}
    result = cp.evaluate(model, cp.load_task([row]), cp.Circuit.empty(model))
    park, year = slow.ids(model, " park year")[1:]
    for found, side in [(result.model_metric, "clean"), (result.empty_metric, "corrupted")]:
        logits = slow.plain_logits(model, row[side] + " the")
        assert found == pytest.approx(float(logits[park] - logits[year]), abs=1e-5)


def test_greater_than_runs_where_digits_are_split():
    model = cp.load(tiny.module("llama"), tokenizer=tiny.tokenizer("pieces"))
    experiment = Experiment(model, cp.load_task("greater-than", size=200))
    assert len(experiment.examples) == 200
    for pair, example in zip(experiment.encoded.pairs, experiment.examples, strict=True):
        year = next(pair.clean[start:end] for name, start, end in pair.spans if name == "year")
        appended = text_of(model, example["clean"]).partition(pair.clean)[2]
        right, wrong = (
            [appended + x for x in show(model.tokenizer, example[key][0])] for key in ("answers", "wrong_answers")
        )
        assert all(text.ljust(2, "0") > year for text in right) and all(text.ljust(2, "9") <= year for text in wrong)


@pytest.mark.parametrize("seed", range(5))
def test_a_table_gives_pairs_with_another_rows_entry_and_answer(seed):
    task, known = table(seed=seed), {TEMPLATE.format(who=who): (where,) for who, where in FACTS}
    assert [pair.clean for pair in task] == list(known) and task.metric == "logit_diff" and task.spans == ("who",)
    for pair in task:
        assert pair.corrupted != pair.clean
        assert (pair.answer, pair.wrong_answer) == (known[pair.clean], known[pair.corrupted])
    train, test = ({text for pair in part for text in (pair.clean, pair.corrupted)} for part in task.split())
    assert train and test and not train & test


@pytest.mark.parametrize("text", ["who,where\n{}", "Facts\n\nWHO;Where\n{}\n;\n", "who\twhere\n{}"])
def test_a_table_is_read_however_it_was_saved(tmp_path, text):
    separator = next(mark for mark in ",;\t" if mark in text)
    (tmp_path / "facts.csv").write_text(text.format("\n".join(f"{a}{separator} {b} " for a, b in FACTS)))
    task = cp.load_task(tmp_path / "facts.csv", template=TEMPLATE, answer="{where}")
    assert [replace(pair, row=0) for pair in task] == [replace(pair, row=0) for pair in table()]


def test_written_prompts_swap_within_their_own_wording_first():
    rows = [
        {"clean": shape.format(who), "span:subject": who, "answer": f"{where}{mark}"}
        for shape, mark in [("{} met", "."), ("So {} gave it", "!")]
        for who, where in FACTS
    ]
    answers = {row["clean"]: (row["answer"],) for row in rows}
    assert all(pair.wrong_answer == answers[pair.corrupted] for pair in cp.load_task(rows, swap="subject"))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"who": "Mary", "answer": "it"}], {"template": TEMPLATE}, "row 1: there are too few rows to swap"),
        ([{"who": "Mary", "answer": "it"}, {"who": "", "answer": "a"}], {"template": TEMPLATE}, "row 2: its `who` is"),
        ([{"whom": "Mary", "answer": "it"}], {"template": TEMPLATE}, "Did you mean 'whom'"),
        ([{"who": "Mary", "place": "it"}], {"template": TEMPLATE}, "no `answer` column"),
        ([{"who": "Mary"}], {"template": "When"}, "names no column"),
        ([{"who": "Mary"}], {"template": TEMPLATE, "answer": "who"}, "names no column"),
        ([{"clean": "Mary met", "span:who": "Tom", "answer": "it"}], {"swap": "who"}, "Row 1: span 'who'"),
        ([{"clean": "Mary met", "span:who": "Mary", "answer": "it"}], {"swap": "whom"}, "Did you mean 'who'"),
        (tiny.rows(2), {"swap": "IO"}, "corrupted prompts of its own"),
        (tiny.rows(2), {"chat_options": {"enable_thinking": False}}, "no effect on the plain prompts"),
        (tiny.rows(2), {"chat": True, "chat_options": {"enable_think": False}}, "no option 'enable_think'"),
    ],
)
def test_bad_input_is_named(rows, options, message):
    with pytest.raises(InputError, match=message):
        Experiment(chat_model(), cp.load_task(rows, **options))


@pytest.mark.parametrize("prefill", [False, True])
def test_spans_are_found_inside_messages(prefill):
    messages = [{"role": "system", "content": " Mary met it "}, {"role": "user", "content": " When {who} met "}]
    model, task = chat_model(), table(template=messages + [{"role": "assistant", "content": "then"}] * prefill)
    experiment = Experiment(model, task, positions="span")
    for (who, _), example in zip(FACTS, experiment.examples, strict=True):
        inside = [at for at, span in enumerate(example["spans"]) if experiment.graph.spans[span] == "who"]
        assert text_of(model, example["clean"][: inside[-1] + 1]).endswith(f"user: When {who}")
        assert text_of(model, example["clean"][inside[0] : inside[-1] + 1]) == f" {who}"
        assert ("assistant: then" in text_of(model, example["clean"])) == prefill


def test_the_templates_own_options_reach_it():
    model = chat_model()
    for options, ending in [({}, "assistant: so"), ({"enable_thinking": False}, "assistant:")]:
        (example,) = Experiment(model, cp.load_task(tiny.rows(1), chat=True, chat_options=options)).examples
        assert text_of(model, example["clean"]).endswith(ending)


def test_counterfact_swaps_subjects_within_a_relation(tmp_path):
    records = [
        {
            "case_id": 0,
            "requested_rewrite": {
                "prompt": prompt,
                "relation_id": relation,
                "subject": who,
                "target_true": {"str": where + relation, "id": "Q1"},
                "target_new": {"str": "nowhere", "id": "Q2"},
            },
            "paraphrase_prompts": ["a"],
        }
        for relation in ("P1", "P2")
        for (who, where), prompt in zip(FACTS[:2], ["{} met", "So {} gave"], strict=True)
    ]
    (tmp_path / "counterfact.json").write_text(json.dumps(records))
    pair = cp.load_task(tmp_path / "counterfact.json")[3]
    assert (pair.clean, pair.corrupted) == ("So John Paul gave", "So Mary gave")
    assert (pair.answer, pair.wrong_answer, pair.spans) == (("yearP2",), ("parkP2",), (("subject", 3, 12),))


def test_blimps_prefixes_are_read():
    whole = {"sentence_good": "A b c.", "sentence_bad": "A d c.", "UID": "x", "pairID": "0", "one_prefix_method": True}
    two = cp.load_task(
        [{**whole, "two_prefix_prefix_good": "A b", "two_prefix_prefix_bad": "A d", "two_prefix_word": "c"}]
    )
    assert (two[0].clean, two[0].corrupted, two[0].answer, two.metric) == ("A b", "A d", ("c",), "log_prob")
    one = cp.load_task([{**whole, "one_prefix_prefix": "A", "one_prefix_word_good": "b", "one_prefix_word_bad": "d"}])
    assert (one[0].clean, one[0].answer, one[0].wrong_answer, one.default_ablation) == ("A", ("b",), ("d",), "mean")
    with pytest.raises(InputError, match="does not say which word to score"):
        cp.load_task([whole])


def test_only_correct_leaves_out_and_counts_what_the_model_gets_wrong():
    model, rows = tiny.model(), tiny.unequal_rows(12)
    whole, kept = (
        cp.evaluate(model, cp.load_task(rows, only_correct=x), cp.Circuit.full(model)) for x in (False, True)
    )
    assert kept.rows == [row for row, margin in zip(whole.rows, whole.pair_model_metric, strict=True) if margin > 0]
    assert 0 < kept.filtered_out == 12 - kept.pairs and whole.filtered_out == 0
    backwards = [replace(pair, answer=pair.wrong_answer, wrong_answer=pair.answer) for pair in planted.task(4, 0)]
    with pytest.raises(InputError, match="gets no pair"):
        cp.discover(planted.model(0), replace(planted.task(4, 0), pairs=tuple(backwards), only_correct=True), "eap")


def test_a_list_in_a_table_is_a_set_of_answers_and_never_text():
    rows = [{"who": "Mary", "where": ["park", "it"]}, {"who": "Tom", "where": ["year"]}]
    task = cp.load_task(rows, template=TEMPLATE, answer="{where}")
    assert (task[0].answer, task[0].wrong_answer) == (("park", "it"), ("year",))
    with pytest.raises(InputError, match="`where` is a list"):
        cp.load_task(rows, template=TEMPLATE, answer="the {where}")


@pytest.mark.parametrize("seed", range(10))
def test_an_answer_that_another_row_calls_right_is_never_the_wrong_one(seed):
    facts = [("Mary", "park"), ("Mary", "year"), ("Tom", "year"), ("Sam", "it"), ("Kate", "so")]
    task = cp.load_task([{"who": a, "answer": b} for a, b in facts], template="{who}", seed=seed)
    for pair in task:
        assert (pair.clean, *pair.wrong_answer) not in facts and (pair.corrupted, *pair.answer) not in facts
        assert pair.problem is None


def test_a_prefill_is_known_in_any_letter_case_and_another_name_for_it_is_refused():
    def pair(role):
        messages = [{"role": "User", "content": "When"}, {"role": role, "content": "so"}]
        return cp.load_task([{"clean": messages, "answer": "it"}])[0]

    assert pair("Assistant").clean == (("user", "When"), ("assistant", "so"))
    assert "call it 'assistant'" in pair("model").problem
