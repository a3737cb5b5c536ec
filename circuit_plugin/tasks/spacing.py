"""Whether a space stands between a prompt and an answer that was written without one.

The text often decides: an open quote, an elided article, a script without spaces. Where it only suggests, as in
"hydro" + "gen", the rule's choice is put to the model (plugin/spelling.py).
"""

from __future__ import annotations

import re
import unicodedata
from keyword import iskeyword
from typing import NamedTuple

# Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Chinese, Japanese and Yi, with their wide punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u1950-\u19ff\u1a20-\u1aaf\u2e80-\u312f\u3190-\ua4cf\uf900-\ufaff\ufe30-\ufe4f"
    "\uff00-\uff9f\U00020000-\U0003ffff]"
)
_NEW_WORD = re.compile(r"""[-−+$€£¥₹#@"“„«‘¿¡(\[{]*\w""")
_OPERATOR = re.compile(r"[-−–—=+*/<>→←⇒×÷^&|%≈≠≤≥!:]+")
_STOPS = ".,:;!?%…।॥،؛؟۔։።፣°"
_QUOTES = "\"'`“”„‘’ʼ«»"
_APOSTROPHES = "'’ʼ"
_CODE = re.compile(r"[A-Za-z]\w*[(\[]|\w_\w|[{};]\s*$|\w +[-+:]?= |^(import|def|from \S+ import|#include) ", re.M)
_ABBREVIATION = re.compile(r"\W*((\w\.){2,}|(etc|vs|cf|approx|al|inc|ltd|co|jr|sr|bzw|ca)\.)|.*\.\.", re.IGNORECASE)
# Endings that are never words: English suffixes and Korean particles.
_SUFFIX = re.compile(r"(ing|ly|ness|tion|는|을|를|은|의|에|에서|에게|으로|입니다|이다)(?!\w)")
_LOWER_CASE_PROSE = re.compile(r"(?:[a-z][a-z',.!?]* ){3,}(?!www)[a-z']+\.")
_LOOK_BACK = 200


class Ending(NamedTuple):
    """All of a prompt that decides how an answer follows it. Rows that share one share their answers' tokens."""

    text: str
    """The last two words. Tokens do not reach back past a space, so they are context enough."""
    in_code: bool = False
    spaced: bool | None = None
    """Whether a word that follows is set off, where the rest of the prompt shows that."""

    @classmethod
    def of(cls, prompt: str) -> Ending:
        text = prompt[len(prompt.rstrip().rsplit(" ", 2)[0]) * (prompt.count(" ") > 2) :][-60:]
        in_code = bool(_CODE.search(prompt[-_LOOK_BACK:]))
        if prompt.endswith(tuple(_QUOTES)):
            return cls(text, in_code, _closes_quote(prompt))
        if not in_code and _LOWER_CASE_PROSE.fullmatch(prompt):
            return cls(text, in_code, True)  # Here a small letter after a full stop starts a sentence.
        return cls(text, in_code, _precedent(prompt))


def needs_space(ending: Ending, answer: str) -> bool:
    """Whether `answer`, written without a leading space, is a new word that is set off by one."""
    text = _without_marks(ending.text)
    if not text or text[-1].isspace() or not _NEW_WORD.match(answer):
        return False
    previous, word = ["", *text.split()][-2:]
    if _UNSPACED.match(word[-1]):
        # Only a word that is cited in a spaced script is followed by a space.
        return previous[-1:].isalpha() and word.isalpha() and not _UNSPACED.search(previous + answer)
    if _UNSPACED.search(word) and (word[-1].isalnum() or _UNSPACED.search(answer)):
        return False
    if ending.spaced is not None:
        return ending.spaced
    if answer[0].isdigit() and _continues_number(text, answer):
        return False
    if _OPERATOR.fullmatch(word) and word != text:
        is_sign = word in ("-", "−") and bool(_OPERATOR.fullmatch(previous))
        return not is_sign and previous != "#include"
    if answer[0] == "_" or (ending.in_code and answer[0] in "([" and (word[-1].isalnum() or word[-1] in ")]")):
        return iskeyword(word)
    if word[-1] == "." and not _ABBREVIATION.fullmatch(word) and not word[:-1].isdigit():
        return not (ending.in_code or answer[0].islower())  # An attribute, a domain or a file's ending.
    if word.endswith("::") or (word[-1].isalpha() and _SUFFIX.match(answer)):
        return False
    return word[-1].isalnum() or word[-1] in _STOPS or unicodedata.category(word[-1]) in ("Pe", "So", "Sk")


def is_settled(ending: Ending, answer: str) -> bool:
    """Whether the text leaves no doubt about how `answer`, as it was typed, follows the prompt."""
    bare = answer.lstrip(" ")
    if not bare[:1].strip() or ending.text.endswith(" "):
        return True
    if answer != bare:
        return needs_space(ending, bare) or not _NEW_WORD.match(bare)
    attaches = bare[0] in ".,:;!?)]}" or unicodedata.category(bare[0]).startswith("M")
    return attaches or ending.text[-1:].isspace()


def _without_marks(text: str) -> str:
    """Accents, vowel signs and joiners belong to the letter before them."""
    return "".join(char for char in text if unicodedata.category(char) not in ("Mn", "Mc", "Me", "Cf"))


def _continues_number(text: str, digits: str) -> bool:
    """As in "the year 17" + "52", "3." + "14", "1," + "000" and "1447, 14" + "52", but not in "1 2 3" + "4"."""
    if listed := re.search(r"(\d+),? +(\d+)(,?)\Z", text):
        before, begun, closed = listed.groups()
        completed = begun + re.split(r"\D", digits)[0]
        return not closed and len(completed) == len(before) > 2
    return bool(
        re.search(r"\d\.?\Z", text)
        or (re.search(r"\d,\Z", text) and re.match(r"\d{3}\b", digits))
        or (re.search(r"\b(at|is|by|until|from|to) \d\d?:\Z", text) and re.match(r"[0-5]\d\b", digits))
    )


def _closes_quote(prompt: str) -> bool:
    """Whether the last character ends a quotation or a word, where it might open one or elide a vowel."""
    mark, before = prompt[-1], prompt[:-1]
    if mark in "«»" and before.endswith((" ", "\xa0", "\u202f")):
        return mark == "»" and "«" in before  # French sets its quotes off.
    if not before[-1:].strip() or before[-1] in "([{=":
        return False
    if mark in '"`':
        return prompt.count(mark) % 2 == 0
    if mark not in _APOSTROPHES:
        return mark != "„" and (mark in "”»" or any(opener in before for opener in "„‚»"))
    if re.search(r"\b(\w{2,}s|\w{2,}in|po)\Z", before):  # The boys', goin', un po'.
        return True
    if re.search(r"\b([cdjlmnst]|\w*qu|\w*ll|un)\Z", before, re.IGNORECASE) and not re.search(r"['‘]\w+\Z", before):
        return False
    # Apostrophes inside words open and close nothing.
    return len(re.findall(r"(?<!\w)['‘’]|['’](?!\w)", before[-_LOOK_BACK:].rpartition("\n")[2] + "x")) % 2 == 1


def _precedent(prompt: str) -> bool | None:
    """What followed the prompt's last word before, if that is a cue such as "A:" or "self."."""
    cue = re.search(r"(?<!\w)[^\W\d]\w*[.:=>]+\Z", prompt[-60:])
    earlier = cue and re.findall(rf"(?<!\w){re.escape(cue[0])}( ?)\w", prompt)
    return earlier[-1] == " " if earlier else None
