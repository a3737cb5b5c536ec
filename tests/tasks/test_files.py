"""Task files as people and other tools save them."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.tasks.encoding import encode_usable, usable_task
from circuit_plugin.tasks.storage import load_prompts, save_prompts
from circuit_plugin.tasks.tokens import show

import tiny

ROWS = [{key: value.replace(" met", ", met") for key, value in row.items()} for row in tiny.rows(4)]


def delimited(rows=ROWS, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def loaded(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text.encode())
    return cp.load_task(tmp_path / name, **options)


def content(task):
    return [(pair.clean, pair.corrupted, pair.answer, pair.wrong_answer, pair.spans) for pair in task]


CLEAN = delimited()
HEADER, BODY = CLEAN.split("\n", 1)
SAVED = {
    "semicolons.csv": delimited(separator=";"),
    "tabs.tsv": delimited(separator="\t"),
    "mark.csv": "\ufeff" + CLEAN,
    "windows.CSV": CLEAN.replace("\n", "\r\n"),
    "case.csv": "Clean, CORRUPTED ,Answer,Wrong Answer,Span:IO\n" + BODY,
    "gaps.csv": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title.csv": 'My "clean" pairs, version 2\n\n' + CLEAN,
    "title-is-a-column.csv": "Prompt,,,,\n" + CLEAN,
    "hint.csv": "sep=;\n" + delimited(separator=";"),
    "joined.csv": delimited(ROWS[:2]) + delimited(ROWS[2:]),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "spread.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}),
    "list.json": "\ufeff" + json.dumps(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_scores(tmp_path, name):
    task, expected = loaded(tmp_path, name, SAVED[name]), cp.load_task(ROWS)
    assert content(task) == content(expected)
    assert (cp.discover(tiny.model(), task, "eap").scores == cp.discover(tiny.model(), expected, "eap").scores).all()


def test_tables_in_memory_and_parquet(tmp_path):
    pd, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets.arrow_dataset")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "pairs.parquet")
    for source in (
        pd.DataFrame(ROWS),
        datasets.Dataset.from_list(ROWS),
        pa.Table.from_pylist(ROWS),
        tmp_path / "pairs.parquet",
    ):
        assert content(cp.load_task(source)) == content(cp.load_task(ROWS))


def test_skipping_a_record_keeps_the_others_on_its_line(tmp_path):
    text = " ".join(map(json.dumps, [*ROWS, {**ROWS[0], "corrupted": ROWS[0]["clean"]}]))
    usable = usable_task(loaded(tmp_path, "a.jsonl", text, skip_unusable=True), tiny.tokenizer(), tiny.model().config)
    assert content(usable) == content(cp.load_task(ROWS))


def test_cells_stay_text(tmp_path):
    task = loaded(tmp_path, "a.csv", "clean,corrupted,answer,wrong_answer\nNone,NA,04, null\n")
    assert content(task) == [("None", "NA", ("04",), (" null",), ())]


def test_a_space_typed_after_every_separator_is_not_part_of_the_cells(tmp_path):
    task = loaded(tmp_path, "a.csv", 'clean, corrupted, answer\n"So, Ann", "So, Bob", " ran"\nAnn, Bob, ran\n')
    assert [row[:3] for row in content(task)] == [("So, Ann", "So, Bob", (" ran",)), ("Ann", "Bob", ("ran",))]


def test_columns_are_mapped_by_name(tmp_path):
    text = "Sentence,easy,hard,next\na b,a c,a d,300\n"
    task = loaded(
        tmp_path,
        "a.csv",
        text,
        columns={"clean": "sentence", "corrupted": "Hard", "answer_id": "next"},
        metric="log_prob",
    )
    assert content(task) == [("a b", "a d", (300,), (), ())]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", " \n", "it is empty"),
        ("a.csv", "clean,corrupted\n", "has no rows"),
        ("a.csv", "text,corrupted\na,b\n", "no header names a column.*Call the column of clean prompts"),
        ("a.jsonl", '{"text": "a"}', "no `clean` column, but has: text"),
        ("a.csv", "clean,corupted,answer\na,b,c\n", "no `corrupted` column, but has: corupted"),
        ("a.csv", "clean,corrupted,anwser\na,b,c\n", "no `answer` column, but has: anwser"),
        ("a.csv", "clean,corrupted,wrong_answer\na,b,c\n", "no `answer` column"),
        ("a.csv", "clean,corrupted,answer,wrong\na,b,c,d\n", "no `wrong_answer` column, but has: wrong"),
        ("a.csv", "clean,corrupted\na,b\nThen, a,b\n", "line 3 has more cells"),
        ("a.csv", 'clean,corrupted\n"a,b\nc,d\n', "line 2: .* Close its quotes"),
        ("a.csv", "clean,Clean\na,b\n", "both called 'clean'"),
        ("a.jsonl", '{"clean": "a"}\n{"clean": }\n', "line 2 is not JSON"),
        ("a.json", '["a", "b"]', "Row 1 is 'a'"),
        ("a.parquet", "clean", "Cannot read"),
        ("a.xlsx", "clean", "Unknown kind of file"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, name, text)


def test_unknown_tasks_options_and_sizes_are_refused(tmp_path):
    for arguments, options, message in [
        ("oio", {}, "Did you mean 'ioi'"),
        (tmp_path / "absent.csv", {}, "There is no task file"),
        ("ioi", {"metrc": "kl"}, "Did you mean 'metric'"),
        ("ioi", {"ablation": "zeros"}, "Did you mean 'zero'"),
        ("ioi", {"size": 10**7}, "the limit is 1,000,000"),
    ]:
        with pytest.raises(InputError, match=message):
            cp.load_task(arguments, **options)
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(InputError, match="over the limit of 512 MB"):
        cp.load_task(tmp_path / "large.csv")


YEARS = tuple(f"{year:02}" for year in range(100))
CHOICES = {"prompt": "Q A", "choices": {"label": ["A", "B"]}, "answerKey": 1}
LAYOUTS = {
    "auto-circuit": (
        {
            "seq_labels": ["a"],
            "prompts": [{"clean": "a", "corrupt": "b", "answers": [" c", 7], "wrong_answers": [" d"]}],
        },
        ("a", "b", (" c", "7"), (" d",)),
    ),
    "feature-circuits": (
        {"clean_prefix": "a", "patch_prefix": "b", "clean_answer": " c", "patch_answer": " d", "case": "x"},
        ("a", "b", (" c",), (" d",)),
    ),
    "feature-circuits clusters": (
        {"7": {"context": ["One", ",", " two"], "answer": ","}},
        ("One, two", None, (",",), ()),
    ),
    "MIB ioi": (
        {
            "prompt": "a",
            "metadata": {"indirect_object": "c", "subject": "d"},
            "s2_io_flip_counterfactual": {"prompt": "b"},
        },
        ("a", "b", ("c",), ("d",)),
    ),
    "MIB choices": (
        {**CHOICES, "symbol_counterfactual": {**CHOICES, "prompt": "Q 1", "choices": {"label": ["1", "2"]}}},
        ("Q A", "Q 1", ("B",), ("2",)),
    ),
    "MIB arithmetic": (
        {
            "prompt": "1 + 2 = ",
            "label": 3,
            "operator": "+",
            "random_counterfactual": {"prompt": "2 + 2 = ", "label": 4},
        },
        ("1 + 2 = ", "2 + 2 = ", ("3",), ("4",)),
    ),
    "Edge-Pruning": (
        {"clean": "1 + 2 = <predict>3</predict>.", "corrupted": "1 + 4 = <predict>5</predict>.", "split": "train"},
        ("1 + 2 = ", "1 + 4 = 5.", ("3",), ()),
    ),
    "EAP-IG ioi": (",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n7,a,b,c,5,6", ("a", "b", (5,), (6,))),
    "EAP-IG years": (
        "clean,corrupted,label\n1304 to 13,1301 to 13,4",
        ("1304 to 13", "1301 to 13", YEARS[5:], YEARS[:5]),
    ),
    "EAP-IG years as idx": (
        "clean,corrupted,correct_idx\n1352 to 13,1301 to 13,52",
        ("1352 to 13", "1301 to 13", YEARS[53:], YEARS[:53]),
    ),
    "EAP-IG gender": ("clean,corrupted,clean_answer_idx,corrupted_answer_idx,label\na,b,5,6,1", ("a", "b", (5,), (6,))),
    "EAP-IG facts": (
        "clean,capital,country,country_idx,corrupted,corrupted_country_idx\n a,x,y,5, b,6",
        (" a", " b", (5,), (6,)),
    ),
    "EAP-IG hypernyms": (
        "clean,answers,answers_idx,corrupted,corrupted_answers_idx\na,\"['x', 'y']\",\"[5, 6]\",b,[7]",
        ("a", "b", (5, 6), (7,)),
    ),
    "EAP-IG agreement": ("clean,corrupted,group,plural\na,b,simple,1", ("a", "b", (" are", " go"), (" is", " goes"))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_tools_layouts_load_as_they_are(tmp_path, layout):
    stored, expected = LAYOUTS[layout]
    (tmp_path / "combined_verb_list.csv").write_text(",sing,plur\n0,is,are\n1,goes,go\n")
    task = loaded(tmp_path, *(("a.csv", stored) if isinstance(stored, str) else ("a.json", json.dumps(stored))))
    assert content(task) == [(*expected, ())] and task[0].problem is None
    save_prompts(task, tmp_path / "saved.json")
    assert load_prompts(tmp_path / "saved.json") == task


def test_a_list_in_a_cell_is_never_evaluated(tmp_path):
    marker = tmp_path / "ran"
    task = cp.load_task([{"clean": "a", "corrupted": "b", "answers_idx": f"[open({str(marker)!r}, 'w')]"}])
    assert "looks like a list" in task[0].problem and not marker.exists()


@pytest.mark.parametrize(
    "answer", [" [1]", "[1]", "[12]", " [1, 2]", "[x]", "{1}", '{"a": 1}', "[]", "[[0]]", "[None]"]
)
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_brackets_alone_do_not_make_a_list(tmp_path, kind, answer):
    row = {"clean": "As shown in", "answer": answer}
    assert loaded(tmp_path, f"a.{kind}", delimited([row]) if kind == "csv" else json.dumps(row))[0].answer == (answer,)


@pytest.mark.parametrize(
    ("column", "cell", "in_csv", "in_json"),
    [
        ("answer", '[" a", " b"]', (" a", " b"), (" a", " b")),
        ("answer", '["key"]', ("key",), ('["key"]',)),
        ("answer", '["a", "b"]', ("a", "b"), None),
        ("answer", "[1, 2]", None, ("[1, 2]",)),
        ("answer", "[Mary, Tom]", None, ("[Mary, Tom]",)),
        ("answers", "[1, 2]", ("1", "2"), ("1", "2")),
    ],
)
def test_a_list_that_is_written_as_text_is_one_where_nothing_else_can_be_meant(tmp_path, column, cell, in_csv, in_json):
    row = {"clean": "a", column: cell}
    for name, text, expected in [("a.csv", delimited([row]), in_csv), ("a.json", json.dumps(row), in_json)]:
        (pair,) = loaded(tmp_path, name, text, metric="log_prob")
        assert pair.answer == expected if expected else json.dumps([cell]) in pair.problem


def scored(task):
    """The first pair's prompt, answers and wrong answers, from their tokens."""
    tokenizer = tiny.tokenizer()
    example = encode_usable(task.fit(tokenizer), tokenizer, tiny.model().config).examples[0]
    answers = [show(tokenizer, example[role][0]) for role in ("answers", "wrong_answers")]
    return tokenizer.decode(example["clean"][1:]), *answers


@pytest.mark.parametrize("years", ["1403, 1447, 14", "1698 1747 17", "from $ 1447 to $ 14", "1447-14"])
def test_a_year_is_completed_however_the_prompt_lists_it(years):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([year for year in YEARS if len(tokenizer.tokenize(year)) > 1])
    task = cp.load_task([{"clean": years, "corrupted": years, "correct_idx": 47}], ablation="zero")
    (example,) = encode_usable(task, tokenizer, transformers.GPT2Config()).examples
    assert (*show(tokenizer, example["wrong_answers"][0] + example["answers"][0]),) == YEARS
    assert (
        tokenizer.decode(example["clean"][1:]) == years
        and len(example["answers"][0]) == 52
        and task.metric == "prob_diff"
    )


def test_a_plural_counts_only_with_a_singular_of_one_token(tmp_path):
    (tmp_path / "combined_verb_list.csv").write_text("sing,plur\nmet,gave\nparks,park\nyear,years\n")
    task = loaded(tmp_path, "a.csv", "clean,corrupted,group,plural\na it,a so,x,1\na to,a at,x,0\n")
    assert scored(task) == ("a it", [" gave"], [" met", " year"])
    assert scored(task[1:]) == ("a to", [" met", " year"], [" gave"])


def test_answers_that_their_tools_score_as_written_get_no_space(tmp_path):
    cluster = {"7": {"context": ["When", " Mary"], "answer": "s"}}
    assert scored(loaded(tmp_path, "a.json", json.dumps(cluster))) == ("When Mary", ["s"], [])
    choices, sums = LAYOUTS["MIB choices"][0], json.dumps(LAYOUTS["MIB arithmetic"][0]).replace("= ", "=")
    assert scored(cp.load_task([choices], ablation="zero")) == ("Q A", ["B"], ["2"])
    assert scored(cp.load_task([choices], ablation="zero", exact_answers=False)) == ("Q A ", ["B"], ["2"])
    assert scored(loaded(tmp_path, "a.json", sums)) == ("1 + 2 =", ["3"], ["4"])


def test_hypernyms_are_scored_by_their_total_probability(tmp_path):
    assert loaded(tmp_path, "a.csv", LAYOUTS["EAP-IG hypernyms"][0]).metric == "prob_diff"
