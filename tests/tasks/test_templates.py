"""Generated pairs, and splits."""

import pytest

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.tasks.loading import builtin_tasks

import tiny


def words(pair, text):
    return {name: text[start:end] for name, start, end in pair.spans}


def test_ioi_has_its_templates_in_both_name_orders():
    templates = {pair.template for pair in cp.load_task("ioi")}
    swapped = {text.replace("{IO}", "*").replace("{S1}", "{IO}").replace("*", "{S1}") for text in templates}
    assert len(templates) >= 30 and swapped == templates


@pytest.mark.parametrize("corruption", ["abc", "third-name", "flip"])
def test_ioi_corruptions(corruption):
    for pair in cp.load_task("ioi", corruption=corruption, size=200):
        names = words(pair, pair.clean)
        assert names["S1"] == names["S2"] != names["IO"] and (pair.answer, pair.wrong_answer) == (
            (names["IO"],),
            (names["S1"],),
        )
        changed = [new for old, new in zip(pair.clean.split(), pair.corrupted.split(), strict=True) if old != new]
        if corruption == "flip":
            assert changed == [names["IO"]]
        else:
            assert len(set(changed) - set(names.values())) == len(changed) == (3 if corruption == "abc" else 1)


def test_greater_than_answers_are_the_later_years():
    for pair in cp.load_task("greater-than", size=50):
        year = int(words(pair, pair.clean)["year"])
        assert [int(answer) for answer in pair.answer] == list(range(year + 1, 100))
        assert [int(answer) for answer in pair.wrong_answer] == list(range(year + 1))


def test_agreement_runs_both_ways():
    verbs = {
        "is": False,
        "was": False,
        "has": False,
        "does": False,
        "are": True,
        "were": True,
        "have": True,
        "do": True,
    }
    plural = set()
    for pair in cp.load_task("agreement", size=100):
        subject = words(pair, pair.clean)["subject"]
        plural.add(many := subject.endswith(("s", "men", "children")))
        assert verbs[pair.answer[0]] is many and verbs[pair.wrong_answer[0]] is not many
    assert plural == {True, False}


@pytest.mark.parametrize("name", builtin_tasks())
def test_splits_are_seeded_and_share_no_prompt(name):
    task = cp.load_task(name)
    train, test = task.split()
    first, second = ({text for pair in part for text in (pair.clean, pair.corrupted)} for part in (train, test))
    assert not first & second and len(train) + len(test) == 512 and abs(len(test) - 256) < 8
    assert (train, test) == cp.load_task(name).split() and test != task.split(seed=1)[1]
    assert task.pairs != cp.load_task(name, seed=1).pairs


def test_other_ways_to_split():
    train, test = cp.load_task("ioi").split(0.25, by="template")
    assert not {pair.template for pair in train} & {pair.template for pair in test} and 100 < len(test) < 156
    rows = [{"clean": str(number), "corrupted": "x"} for number in range(10)]
    with pytest.raises(InputError, match="split by 'clean'"):
        cp.load_task(rows).split()
    assert [len(part) for part in cp.load_task(rows).split(by="clean")] == [5, 5]
    marked = [
        {"clean": row["clean"], "split": "Train" if number < 7 else "validation"} for number, row in enumerate(rows)
    ]
    assert [pair.clean for pair in cp.load_task(marked).split()[1]] == ["7", "8", "9"]


def test_only_words_that_suit_the_tokenizer_are_kept_and_counted():
    train, test = (part.fit(tiny.tokenizer()) for part in cp.load_task("ioi", size=64).split())
    assert {pair.answer[0] for pair in (*train, *test)} <= set(tiny.NAMES)
    assert not {pair.clean for pair in train} & {pair.clean for pair in test}
    assert train.notes == ("10 of 90 names suit the tokenizer",)
    assert cp.discover(tiny.model(), train[:3], "eap").provenance["task"]["notes"] == list(train.notes)
    assert "all are used" in cp.load_task("greater-than").fit(tiny.tokenizer("pieces")).notes[0]


TEMPLATE = """
templates = ["{who} said {{{what}}} to"]
answer = "{who}"
slots = { who = "names", what = "things" }
corruptions = { other = { who = "names" } }
words = { names = ["Mary", "John"], things = "things.txt" }
"""


def test_a_users_own_template_file(tmp_path):
    (tmp_path / "things.txt").write_text("\ufeffyes\r\n\r\n")
    (tmp_path / "mine.toml").write_text(TEMPLATE)
    task = cp.load_task(tmp_path / "mine.toml", size=2)
    assert {pair.corrupted for pair in task} == {"Mary said {{yes}} to", "John said {{yes}} to"}
    for text, message in [
        (TEMPLATE, "give only 2 different pairs"),
        (TEMPLATE.replace("{what}", "{wat}"), "Did you mean 'what'"),
        (TEMPLATE.replace("answer", "anser"), "anser: Extra inputs"),
        (TEMPLATE.replace("things.txt", "absent.txt"), "absent.txt"),
    ]:
        (tmp_path / "mine.toml").write_text(text)
        with pytest.raises(InputError, match=message):
            cp.load_task(tmp_path / "mine.toml")
