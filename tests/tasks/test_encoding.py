"""Tokens: BOS, answers in context, unusable rows and spans."""

import pytest
import torch
import transformers

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.tasks.encoding import encode
from circuit_plugin.tasks.metrics import find_metric
from circuit_plugin.tasks.tokens import show

import slow
import tiny

CONFIG = transformers.LlamaConfig(vocab_size=tiny.VOCABULARY, max_position_embeddings=64)
PAIR = {"clean": "When Mary met John", "corrupted": "When Anna met John", "answer": " Mary", "wrong_answer": " Anna"}


def encoded(rows, tokenizer=None, positions=None, **options):
    task = cp.load_task(rows, **options)
    return encode(
        task, tokenizer or tiny.tokenizer(), CONFIG, find_metric(task.metric), task.default_ablation, positions
    )


@pytest.mark.parametrize(("bos", "count"), [("adds", 1), ("has", 1), ("none", 0)])
def test_the_answer_position_follows_the_real_tokens(bos, count):
    tokenizer = tiny.tokenizer(bos=bos)
    (example,) = encoded([PAIR], tokenizer).examples
    assert show(tokenizer, example["clean"]) == ["<s>"] * count + ["When", " Mary", " met", " John"]
    assert example["positions"] == [3 + count]
    assert len(encoded([PAIR], tokenizer, bos=False).examples[0]["clean"]) == 4


def test_chat_prompts_get_exactly_one_bos():
    tokenizer = tiny.tokenizer(bos="adds")
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:"
    forms = [
        (lambda text: text, True),
        (lambda text: f"<s>user: {text}\nbot:", False),
        (lambda text: [{"role": "user", "content": text}], False),
    ]
    for form, chat in forms:
        row = {**PAIR, "clean": form(PAIR["clean"]), "corrupted": form(PAIR["corrupted"])}
        (example,) = encoded([row], tokenizer, chat=chat).examples
        assert tokenizer.decode(example["clean"]) == "<s>user: When Mary met John\nbot:"
    with pytest.raises(InputError, match="no chat template"):
        encoded([PAIR], chat=True)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("ending", "answer"), [("", " Mary"), ("", "Mary"), (" ", "Mary"), (" ", " Mary"), ("", "Mary ")]
)
def test_answers_are_tokenised_in_context(style, ending, answer):
    tokenizer = tiny.tokenizer(style)
    row = {**PAIR, "clean": PAIR["clean"] + ending, "corrupted": PAIR["corrupted"] + ending, "answer": answer}
    (example,) = encoded([row], tokenizer).examples
    assert example["clean"][1:] + example["answers"][0] == tokenizer("When Mary met John Mary").input_ids


def test_an_id_after_a_final_space_is_scored_like_its_text():
    row = {"clean": "When Mary met ", "corrupted": "When Anna met "}
    (token,) = tiny.tokenizer()(" John").input_ids
    by_id = encoded([{**row, "target_id": token}], columns={"answer": "target_id"})
    assert by_id.examples == encoded([{**row, "answer": "John"}]).examples


def test_a_bare_space_piece_joins_the_prompt():
    tokenizer = tiny.tokenizer("pieces")
    (example,) = encoded([{**PAIR, "answer": "52", "wrong_answer": "61"}], tokenizer).examples
    assert show(tokenizer, [example["clean"][-1], example["corrupted"][-1]]) == [" ", " "]
    assert show(tokenizer, example["answers"][0] + example["wrong_answers"][0]) == ["5", "6"]


def test_unusable_rows_stop_the_run_unless_they_are_skipped():
    rows = [PAIR, {**PAIR, "corrupted": PAIR["clean"]}, {**PAIR, "answer": None}]
    with pytest.raises(InputError, match=r"(?s)row 2: .* the same.*row 3: .*skip_unusable"):
        cp.discover(tiny.model(), cp.load_task(rows), "eap")
    result = cp.evaluate(tiny.model(), cp.load_task(rows, skip_unusable=True), cp.Circuit.empty(tiny.model()))
    assert (result.pairs, result.skipped, result.provenance["task"]["skipped_rows"]) == (1, 2, [2, 3])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"corrupted": PAIR["clean"]}, "are the same"),
        ({"corrupted": ""}, "no corrupted prompt"),
        ({"clean": " "}, "clean prompt is empty"),
        ({"answer": None}, "no `answer`"),
        ({"wrong_answer": " Mary Anna"}, "is the start of the other"),
        ({"clean": "Mary" + " a" * 70, "corrupted": "Anna" + " a" * 70}, "limit is 64"),
        ({"clean": "a" * 10**6}, "1,000,000 characters"),
        ({"answer": "['Mary', 'Tom']"}, "looks like a list"),
        ({"clean": ["When", "Mary"]}, "must be text"),
        ({"span:who": "Tom"}, "in the prompt 0 times"),
    ],
)
def test_each_unusable_row_has_its_reason(change, reason):
    ((row, found),) = encoded([PAIR, {**PAIR, **change}]).unusable
    assert row == 2 and reason in found


def test_ids_of_another_tokenizer_are_refused_even_when_skipping():
    tokenizer = tiny.tokenizer()
    words = tokenizer(" Mary John Tom Anna").input_ids
    pieces = tokenizer("q").input_ids + tokenizer("z").input_ids

    def rows(ids):
        return [{"clean": PAIR["clean"], "corrupted": PAIR["corrupted"], "correct_idx": token} for token in ids]

    assert len(encoded(rows(words)).examples) == 4
    for ids, message in [([*words, 90_000], "token id 90000"), (words + pieces, "pieces of words .*Johnq")]:
        with pytest.raises(InputError, match=message):
            encoded(rows(ids), skip_unusable=True)


def test_answers_of_several_tokens_sum_their_log_probabilities():
    model, answer = tiny.model("llama"), " Mary and Tom"
    task = cp.load_task([{**PAIR, "answer": answer, "wrong_answer": None}, {**PAIR, "wrong_answer": None}])
    ids = slow.ids(model, PAIR["clean"] + answer)
    expected = slow.run(model, ids)[0].log_softmax(-1)[range(4, 7), ids[5:]]
    result = cp.evaluate(model, task, cp.Circuit.full(model))
    assert result.metric_name == "log_prob"
    assert result.pair_metric == pytest.approx([float(expected.sum()), float(expected[0])], abs=1e-4)


def test_sets_of_one_and_of_forty_answers_share_a_batch():
    model, many = tiny.model(), list(range(300, 340))
    rows = [
        {"clean": "1 Mary", "corrupted": "1 Anna", "answer_id": ids, "wrong_answer_id": [9]} for ids in ([300], many)
    ]
    rows = [{**row, "clean": row["clean"] + ":", "corrupted": row["corrupted"] + ":"} for row in rows]
    logits = slow.plain_logits(model, "1 Mary:")
    probabilities = logits.softmax(-1)

    def best_answer(logits, target):
        return logits.masked_fill(~target.answer, -torch.inf).amax(-1)

    for metric, value in [
        ("logit_diff", lambda ids: logits[ids].mean() - logits[9]),
        ("prob_diff", lambda ids: probabilities[ids].sum() - probabilities[9]),
        ("log_prob", lambda ids: probabilities[ids].sum().log()),
        (best_answer, lambda ids: logits[ids].max()),
    ]:
        result = cp.evaluate(model, cp.load_task(rows), cp.Circuit.full(model), metric=metric)
        assert result.pair_metric == pytest.approx([float(value([300])), float(value(many))], abs=1e-5)


def test_tagged_text_is_scored_by_kl_over_its_span():
    row = {"clean": "Mary met <predict>John and Tom</predict> so", "corrupted": "Mary met Anna and Paul so"}
    tokenizer = tiny.tokenizer()
    (example,) = encoded([row]).examples
    assert cp.load_task([row]).metric == "kl"
    assert [tokenizer.decode(example[side]) for side in ("clean", "corrupted")] == [
        "<s>Mary met John and",
        "<s>Mary met Anna and",
    ]
    assert len(example["positions"]) == 3


def test_invisible_characters_and_repeats_are_pointed_out():
    pasted = {**PAIR, **{side: PAIR[side].replace(" met", "\xa0met") for side in ("clean", "corrupted")}}
    repeats, invisible = encoded([PAIR, pasted, PAIR]).notes
    assert repeats.startswith("a row repeats") and invisible.endswith("as typed in row 2")


def test_defaults_follow_the_columns():
    assert cp.load_task([{"clean": "a", "corrupted": "b"}]).metric == "kl"
    assert cp.load_task([{"clean": "a", "answer": "b"}]).default_ablation == "mean"
    with pytest.raises(InputError, match="no corrupted prompts"):
        encoded([{"clean": "a", "answer": "b"}], ablation="corrupted")
    with pytest.raises(InputError, match="logit_diff needs `wrong_answer`"):
        encoded([{"clean": "a", "answer": "b"}], metric="logit_diff")


def test_every_token_falls_in_one_span():
    row = {"clean": "When the Mary met John and", "corrupted": "When the Anna met John and", "span:who": "Mary"}
    result = encoded([row], positions="span")
    names = [result.spans[span] for span in result.examples[0]["spans"]]
    assert names == ["start", "start", "start", "who", "after who", "after who", "last"]
    assert "share a token" in encoded([{**row, "span:both": "the Mary"}], positions="span").unusable[0][1]
    assert cp.load_task([{**row, "span:verb": "met"}, row])[1:].spans == ("verb", "who")
    with pytest.raises(InputError, match="positions do not correspond"):
        encoded(tiny.rows(), positions="token")
    with pytest.raises(InputError, match="names no spans"):
        encoded([PAIR], positions="span")
