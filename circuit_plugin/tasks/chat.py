"""Conversations as the text that a tokenizer's chat template makes of them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError
from .task import Messages
from .tokens import encode_text

DATE = datetime(2024, 7, 26)
"""What a template gets when it asks for today's date. Llama 3.1's template has this one written in."""
_SET_HERE = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")
_QUESTION, _REPLY = "A question", "Zq"

# transformers passes templates no functions, so a macro takes the place of its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DATE_CODES = [
    (f"%{flag}{letter}", DATE.strftime(f"%{letter}").lstrip(padding) or "0" * bool(flag))
    for letter in "aAbBcCdDeFfgGhHIjmMpRSTuUVwWxXyYzZ"
    for flag, padding in [("", ""), ("-", "0 ")]
]


class ChatTemplateError(InputError):
    """The template refuses a conversation."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.options = tokenizer, options or {}
        self.asked_for_date = False

    def render(self, messages: Messages) -> str:
        """Up to where the assistant goes on: at the start of its turn or, if it spoke last, inside that."""
        self.asked_for_date = "strftime_now" in self._source
        begun = messages[-1][0] == "assistant"
        return self._apply(messages, self._needs_parts, add_generation_prompt=not begun, continue_final_message=begun)

    @cached_property
    def first_token(self) -> int | None:
        """The special token that the template starts with, by which a prompt that is already in it is known."""
        text = self._trial((("user", _QUESTION),), self._needs_parts) if self.tokenizer.chat_template else ""
        return next(
            (x for x in encode_text(self.tokenizer, text)[:1] if x in self.tokenizer.added_tokens_decoder), None
        )

    @cached_property
    def before_reply(self) -> str:
        """The text before an assistant's first word, as the template writes it. Empty if it writes no replies."""
        text = self._trial((("user", _QUESTION), ("assistant", _REPLY)), self._needs_parts)
        return text.rpartition(_REPLY)[0]

    def reply_is_spaced(self, prompt: str) -> bool | None:
        """Whether a turn that opens after `prompt` starts with a space, as after "[/INST]". None if that is unknown."""
        if not self.before_reply or self.before_reply.rstrip(" ")[-1:] != prompt[-1:]:
            return None
        return self.before_reply.endswith(" ")

    @cached_property
    def _source(self) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The tokenizer has no chat template. Give the prompts as plain text.")
        try:
            source = self.tokenizer.get_chat_template()
        except ValueError as error:
            raise InputError("The tokenizer has several chat templates. Set its `chat_template` to one.") from error
        # A template passes over a variable that it does not know, so a misspelt one would change nothing.
        for name in self.options:
            if name in _SET_HERE or not re.search(rf"\b{re.escape(str(name))}\b", source):
                raise InputError(f"The chat template has no option {name!r}. Check its spelling, or leave it out.")
        return _CLOCK + source if "strftime_now" in source else source

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some models that also see images drop any content that is not a list of parts."""
        question = (("user", _QUESTION),)
        return _QUESTION not in self._trial(question, False) and _QUESTION in self._trial(question, True)

    def _trial(self, messages: Messages, as_parts: bool) -> str:
        try:
            return self._apply(messages, as_parts)
        except ChatTemplateError:
            return ""

    def _apply(self, messages: Messages, as_parts: bool, **options: bool) -> str:
        turns = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text} for role, text in messages
        ]
        settings = {"chat_template": self._source, "date_codes": _DATE_CODES, **self.options, **options}
        try:
            return self.tokenizer.apply_chat_template(turns, tokenize=False, **settings)
        except (TemplateError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ChatTemplateError(
                f"the chat template failed ({error}); change the messages, or give the prompt as plain text"
            ) from error
