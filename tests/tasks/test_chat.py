"""Conversations get the tokens that the tokenizer's own template gives them."""

import json

import numpy as np
import pytest

import circuit_plugin as cp
from circuit_plugin.tasks.encoding import encode_usable

import tiny

TURNS = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}assistant:\n{% endif %}"
SPACED = (
    "{% for m in messages %}{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
)
TAGGED = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' * add_generation_prompt }}"


def templated(template, **options):
    tokenizer = tiny.tokenizer(**options)
    tokenizer.chat_template = template
    return tokenizer


def scored(template, prompt="Hi", answer="Mary", **options):
    """The prompt and its answer, from their tokens."""
    tokenizer = templated(template)
    task = cp.load_task([{"clean": prompt, "answer": answer}], **{"chat": True, **options})
    (example,) = encode_usable(task, tokenizer, tiny.model().config).examples
    return tokenizer.decode(example["clean"] + example["answers"][-1])


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]


@pytest.mark.parametrize(
    "prompt",
    [
        user(PARTS),
        user(["Hi"]),
        user({"type": "text", "text": "Hi"}),
        user(np.array(PARTS)),
        json.dumps(user(PARTS, name=None)),
    ],
)
def test_content_in_parts_is_its_text(prompt):
    assert scored(PLAIN, prompt, chat=False) == "user:\nHi\nassistant:\nMary"


def test_a_template_that_reads_only_parts_gets_them():
    template = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %} ")
    assert scored(template) == "user:\nHi \nassistant:\nMary"


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        (PLAIN, user([{"type": "image", "url": "a.png"}]), "which is not text"),
        (PLAIN, user(None), "which is not text"),
        (PLAIN, user("Hi", tool_calls=[{"name": "add"}]), "has `tool_calls`"),
        (PLAIN, '[{"role": "user", "content": "a "b""}]', "neither JSON nor Python"),
        ("{{ raise_exception('Roles must alternate') }}", "Hi", "chat template failed .Roles must alternate"),
        ("{% for m in messages %}", "Hi", "chat template failed .Unexpected end"),
        ("{{ messages[3].content.strip() }}", "Hi", "chat template failed"),
        ("{{ messages[0].content + 1 }}", "Hi", "chat template failed"),
    ],
)
def test_what_cannot_be_rendered_is_refused_with_its_row(template, prompt, message):
    with pytest.raises(cp.InputError, match=f"row 1: .*{message}"):
        scored(template, prompt)


@pytest.mark.parametrize("bos", ["has", "adds"])
@pytest.mark.parametrize("start", ["", "</s>", "{{ bos_token }}"])
def test_the_tokens_are_the_templates_own(bos, start):
    tokenizer = templated(start + PLAIN, bos=bos)
    expected = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
    by_hand = [(tokenizer.decode(expected), False)] if start else []
    model = cp.load(tiny.module("gpt2"), tokenizer=tokenizer)
    for prompt, chat in [("Hi", True), (user("Hi"), False), *by_hand]:
        task = cp.load_task([{"clean": prompt, "answer": "Mary"}], chat=chat, ablation="zero")
        assert encode_usable(task, tokenizer, model.config).examples[0]["clean"][: len(expected)] == expected
    recorded = cp.evaluate(model, task, cp.Circuit.full(model)).provenance["bos"]
    assert recorded == ("one BOS first" if "bos" in start else "none added")


@pytest.mark.parametrize(
    ("asking", "printed"),
    [
        ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
        ("{{ strftime_now('%B %-d, %H:%M:%S.%f') }}", "July 26, 00:00:00.000000"),
        ("{% if strftime_now is defined %}{% set day = '%d' %}{{ strftime_now(day) | int - 1 }}{% endif %}", "25"),
    ],
)
def test_today_is_always_one_date_and_is_recorded(asking, printed):
    assert scored(asking + PLAIN) == printed + "user:\nHi\nassistant:\nMary"
    model = cp.load(tiny.module("gpt2"), tokenizer=templated(asking + PLAIN))
    task = cp.load_task([{"clean": "Hi", "answer": "Mary"}], chat=True, ablation="zero")
    provenance = cp.evaluate(model, task, cp.Circuit.full(model)).provenance
    assert provenance["chat_date"] == "2024-07-26" and "2024-07-26" in provenance["task"]["notes"][0]


@pytest.mark.parametrize("answer", ["Mary", " Mary"])
@pytest.mark.parametrize(
    ("template", "text"),
    [(PLAIN, "user:\nHi\nassistant:\nMary"), (SPACED, "[I] Hi [/I] Mary"), (TAGGED, "user:Hi;assistant:Mary")],
)
def test_a_turn_opens_as_the_template_writes_it(template, text, answer):
    assert scored(template, answer=answer) == text


def test_a_space_stays_inside_a_turn_and_where_the_user_insists():
    begun = [*user("Hi"), {"role": "assistant", "content": "It is"}]
    assert scored(PLAIN, begun, " Mary") == scored(PLAIN, begun) == "user:\nHi\nassistant:\nIt is Mary"
    assert scored(PLAIN, answer=" Mary", exact_answers=True) == "user:\nHi\nassistant:\n Mary"
    (token,) = tiny.tokenizer()(" Mary").input_ids
    with pytest.raises(cp.InputError, match="that of ' Mary', but the assistant's turn starts without a space"):
        scored(PLAIN, answer=token, columns={"answer_id": "answer"})
