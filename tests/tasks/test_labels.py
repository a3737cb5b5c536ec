"""SHIFT's labels, as people and spreadsheets write them."""

import unicodedata

import pytest

import circuit_plugin as cp


def labelled(labels, spurious="f"):
    return cp.load_labelled([{"text": f"text {row}", "label": x, "spurious": spurious} for row, x in enumerate(labels)])


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("infirmière", unicodedata.normalize("NFD", "Infirmière")),
        ("간호사", unicodedata.normalize("NFD", "간호사")),
        ("nurse", "ｎｕｒｓｅ"),
        ("head nurse", "head\xa0 nurse\u200b"),
        ("21", "21.0"),
    ],
)
def test_one_label_in_two_forms_is_one_class(usual, other):
    train = labelled([usual, usual, other, "chef"])
    assert train.groups == {(usual, "f"): 3, ("chef", "f"): 1}
    assert labelled([other]).spelt_as(train).labels == (usual,)
    assert len(train.ambiguous({other: "F"})) == 3


@pytest.mark.parametrize("missing", ["n/a", "N/A", "#N/A", "NA", "n.a.", "NaN", "null", "?", "-", " "])
def test_a_word_for_no_value_is_no_class(missing):
    with pytest.raises(cp.InputError, match="Row 2 has no label"):
        labelled(["nurse", missing])
    with pytest.raises(cp.InputError, match="Row 1 has no spurious"):
        labelled(["nurse"], missing)


def test_none_and_signs_can_be_classes():
    assert labelled(["none", "+", "-"]).labels == ("none", "+", "-")


def test_a_text_in_two_forms_stays_on_one_side_of_a_split():
    rows = [{"text": unicodedata.normalize(form, f"é {n}"), "label": n} for n in range(9) for form in ("NFC", "NFD")]
    train, test = cp.load_labelled(rows).split()
    assert not set(train.labels) & set(test.labels)
