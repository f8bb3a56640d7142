"""Finds where a reply states its final answer: in a tag, in a box, or after a phrase such as "the answer is"."""

import re
from itertools import pairwise
from typing import NamedTuple


class Statement(NamedTuple):
    start: int  # with `end`, the answer and its marks in the reply
    end: int
    answer: str
    is_phrase: bool = False  # a phrase may be part of the reasoning; a tag or a box is meant for the answer


# How the families of thinking models close a thought.
_THOUGHT_END = re.compile(
    r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>"
    r"|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
# The marks around a thought or an answer, and special tokens such as <|im_end|>.
_MARKUP = re.compile(r"</?(?:think|thinking|thought|reasoning|answer)>|<\|\w+\|>|◁/?think▷|\[/?THINK\]", re.IGNORECASE)
# A tag that opens or closes an answer. The group `closes` is set for the latter.
_TAG = re.compile(r"<(?:(?:final_)?answer|\|begin_of_box\||(?P<closes>/(?:final_)?answer|\|end_of_box\|))>", re.I)
_PLACEHOLDERS = "", "and", "...", "answer", "your answer"  # a tag or box with these only quotes the prompt
# The opening of a LaTeX box, an escaped character, or a brace.
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")
# What stands between the boxes of one answer in several parts: "$ and $x = ".
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|and|or|[a-z](?:_\d)? ?=){0,20}")

_ENGLISH_LEAD_IN = r"""
    \b(?:the\ )?
    (?: (?:(?:final|correct|right|best)\ )?answers?(?:\ (?:choice|option))?
      | (?:final|correct|right|best|only|most\ \w+)\ (?:option|choice)s?
      | final\ result )
    (?: (?:\ (?:to|for|that|here|from|among|in)\b (?:"[^"\n]{0,200}"|[^.":\n]){0,80}?)?  # "to this question"
        \ (?:is|are|(?:would|should|must|will)\ be|(?:seems|appears|has)\ to\ be)\b \**:?
      | [*"]*\ ?[:\uff1a] )
"""
_OTHER_LEAD_INS = r"""
      【答案】 | (?:最终|正确)?(?:答案|正确选项)\**(?:应该?|就)?(?:[是为為选選][:\uff1a]?|[:\uff1a])
    | [故应]选[:\uff1a]?
    | (?:答え?|正解|解答)[:\uff1a] | (?:答え|正解)は、? | (?:정답|(?<!\w)답)(?:은|\ ?:)
    | \b(?:respuesta|réponse|antwort|resposta|risposta|antwoord|ответ|відповідь|odpowiedź|cevap|jawaban(?:nya)?
          |đáp\ án|jibu|الإجابة|الجواب|उत्तर)
      (?:\ (?:finale?|correc?ta|correcte|corretta|đúng|الصحيحة|النهائية))?
      (?:\ (?:es|est|ist|lautet|é|è|is|to|adalah|là|ni|هي|هو|है)(?!\w)\ ?:? | \**\ ?: | \ —)
    | คำตอบคือ
"""
_LINE_LEAD_INS = r"""
      ^[#*\ ]{0,9}(?:final\ )?answer[*\ ]{0,9}$              # a heading, with the answer below it
    | ^\#{4}(?=\ ?[-$]*\d[\d,./]*\ *$ | [^#\n].*\s*\Z)      # GSM8K's mark, told from a heading by what follows
    | (?<=\n)A:(?=.*\s*\Z) | (?:\A|(?<=[.!]\ ))A:(?=\ ?[-$]*\d[\d,./]*\s*\Z)  # "A: 18" to end with
"""
_LEAD_IN = re.compile(f"{_ENGLISH_LEAD_IN}|{_OTHER_LEAD_INS}|{_LINE_LEAD_INS}", re.I | re.VERBOSE | re.MULTILINE)
# Words just before a lead-in that make it no statement: "I wonder what the answer is", "another possible answer is".
_NOT_A_CLAIM = re.compile(r"\b(?:what|whether|if|unless|suppose|another|other|possible|wrong|incorrect) $", re.I)
# What follows a lead-in: displayed mathematics, or else a line with any lettered options right below it.
_AFTER_LEAD_IN = re.compile(
    r"[\s:]*(?:\*+(?=\s)[\s:]*)?(?:as follows:\s*)?"
    r"(?P<answer>\\\[[\s\S]{0,500}?\\\]|\$\$[\s\S]{0,500}?\$\$|.*(?:\n[-* ]*\(?[B-Z][.):] .*)*)"
)
# An answer in a JSON object: the first string or number.
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*)"|([^,}]+)')
# A change of mind, at the start of a sentence or in so many words.
_SECOND_THOUGHTS = re.compile(
    r"(?:^|[.!?\n])[ *]*(?:(?:but |oh,? )?wait\b|no[,:]|hm+\b|actually\b|but then\b|oops|correction\b|on second)"
    r"|\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right|a mistake)|\bI made an? (?:mistake|error)"
    r"|\blet(?: me|'s) (?:redo|recalculate|recount|reconsider|try again)|不对|等等\uff0c",
    re.IGNORECASE,
)
# A sentence ends, and another begins.
_SENTENCE_BREAK = re.compile(r"(?:[^\W\d]{3}|[\d}$])[.!?] +\w|[。\n]\s*\w")
_MOST_EXTRA_WORDS = 3  # beyond the label's, in an answer that stands alone


def split_thought(reply: str) -> tuple[str, str]:
    """Returns the thought with its closing mark, and what follows it. Without such a mark the thought is empty."""
    end = max((mark.end() for mark in _THOUGHT_END.finditer(reply)), default=0)
    return reply[:end], _MARKUP.sub("", reply[end:])


def holds_reasoning(reasoning: str) -> bool:
    return any(character.isalnum() for character in _MARKUP.sub("", reasoning))


def is_bare_answer(text: str, label: str) -> bool:
    """Whether the text is no more than an answer might be: one short phrase, or one formula."""
    n_words = len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", text))
    return n_words <= len(label.split()) + _MOST_EXTRA_WORDS and not _SENTENCE_BREAK.search(text)


def _last_tag(text: str) -> Statement | None:
    for opening, closing in reversed(list(pairwise(_TAG.finditer(text)))):
        content = text[opening.end() : closing.start()].strip()
        if not opening["closes"] and closing["closes"] and content.lower() not in _PLACEHOLDERS:
            inner = _last_box(content) or _last_phrase(content)
            return Statement(opening.start(), closing.end(), inner.answer if inner else content)
    return None


def _last_box(text: str) -> Statement | None:
    """Boxes that follow one another, as in "x = \\boxed{1} and \\boxed{2}", are one answer."""
    opened, boxes = [], []
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (opening := opened.pop())["box"]:
            boxes.append((opening.start(), opening.end(), brace.end()))
    found = None
    for start, inside, end in reversed(boxes):
        if found and not (end <= found.start and _BETWEEN_BOXES.fullmatch(text, end, found.start)):
            break
        content = text[inside : end - 1].strip()
        if content.lower() in _PLACEHOLDERS:
            continue
        if found and content != found.answer:
            content += (" or " if "or" in text[end : found.start] else ", ") + found.answer
        found = Statement(start, found.end if found else end, content)
    return found


def _last_phrase(text: str) -> Statement | None:
    for lead_in in reversed(list(_LEAD_IN.finditer(text))):
        after = _AFTER_LEAD_IN.match(text, lead_in.end())
        if not after or _NOT_A_CLAIM.search(text, max(lead_in.start() - 12, 0), lead_in.start()):
            continue
        answer = _MARKUP.sub("", after["answer"]).strip()
        if lead_in[0].endswith('":') and (value := _JSON_VALUE.match(answer)):
            answer = value[1] or value[2] or ""
        if any(character.isalnum() for character in answer) or "\\" in answer:
            return Statement(lead_in.start(), after.end(), answer, is_phrase=True)
    return None


def _last_statement(text: str) -> Statement | None:
    """A tag outranks a box, and a box a phrase, unless the phrase comes later and says that it is final."""
    if tag := _last_tag(text):
        return tag
    box, phrase = _last_box(text), _last_phrase(text)
    if box and phrase:
        is_final = phrase.start >= box.end and re.match(r"(?i)(?:the |[#* ]*)final|####", text[phrase.start :])
        if not is_final:
            return box._replace(start=phrase.start) if phrase.start < box.start < phrase.end else box
    return phrase or box


def _standing_statement(text: str) -> Statement | None:
    """The last statement; or, if second thoughts follow it, the one after those."""
    if not (statement := _last_statement(text)):
        return None
    # A phrase runs to the end of its line, which may hold the second thoughts already.
    since = text.find(statement.answer[:1], statement.start) + 1 if statement.is_phrase else statement.end
    doubts = list(_SECOND_THOUGHTS.finditer(text[since:]))
    if not doubts:
        return statement
    offset = since + doubts[-1].start()
    later = _last_statement(text[offset:])
    return later and later._replace(start=later.start + offset, end=later.end + offset)


def find_statement(reply: str) -> Statement | None:
    """Returns the final answer's statement. One inside the thought counts only if nothing follows the thought."""
    thought, conclusion = split_thought(reply)
    offset = len(thought) if holds_reasoning(conclusion) else 0
    found = _standing_statement(reply[offset:])
    return found and found._replace(start=found.start + offset, end=found.end + offset)


def split_answer(reply: str) -> tuple[str, str | None]:
    """Returns the reply without its final answer, and that answer: None unless marked, or alone after a thought."""
    if statement := find_statement(reply):
        return reply[: statement.start] + reply[statement.end :], statement.answer
    thought, conclusion = split_thought(reply)
    if thought and holds_reasoning(conclusion) and is_bare_answer(conclusion.strip(), ""):
        return thought, conclusion.strip()
    return reply, None
