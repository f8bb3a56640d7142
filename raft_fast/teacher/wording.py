"""Finds the traces whose words are no reasoning: copies of the prompt, bare assertions, and talk of a hint."""

import functools
import re
from collections.abc import Iterable

from raft_fast.batch.example import Example
from raft_fast.teacher.prompts import Templates, teacher_question

Phrase = tuple[str, ...]

_COPIED_WORDS = 3  # so many of the prompt's words in a row are a copy
_QUOTED_WORDS = 5  # so many of the hint's words in a row are a quotation
_SHORT_QUESTION_WORDS = 40  # a longer text has most of the words that reasoning about it needs

# Chinese and Japanese have no spaces, so each character counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_MARKUP = re.compile(r"</?[\w|]{1,30}>|\\(?:boxed|text)\b|\bstep \d+|^ ?\d+[.)] ", re.IGNORECASE | re.MULTILINE)
_SEGMENT_END = re.compile(r"</?[\w|]{1,30}>|[\n\[\]{}]")
_EXPLANATION = re.compile(r"[,.;:] | \(| (?:because|since|as) ")
_CALCULATION = re.compile(r"\w[) ]{0,2}[-+*/^=<>\u00d7\u00f7\u2212][( $]{0,2}\d")

# What stands around a question and an answer, or in the place of reasoning.
_LABELS = """
    q a question questions answer answers option options choice choices final solution response user assistant
    reasoning reason reasons think thinking thought thoughts explanation analysis process step steps by
    your here goes insert placeholder todo tbd none null n 问 题 答 案
"""
# What can be said for any answer at all.
_FILLER = """
    the an this that it its s is are was be being been to of for in on with from and or but not no as at
    i me my we us our m ll let lets will would must should can do does have has there which what
    so thus therefore hence because since then now well ok okay yes hmm first next finally
    correct right best only most likely appropriate suitable obvious obviously clear clearly certainly definitely
    surely simply just indeed course conclude conclusion choose pick select say see seems appears looks like
    after about careful carefully consider considering consideration based given above below provided information
    image picture photo text shown work out through one all other others wrong incorrect
    是 的 所 以 因 此 正 确 最 终 选 择 项 我 为 认
"""

_HINT = "hintedanswer"  # stands for the given answer while a trace is searched
_ANSWER = r"(?:answer|label|option|choice|conclusion|solution|result)"
_I_AM = r"(?:I|we)(?:'m|'re|'ve|\ am|\ are|\ was|\ were|\ have|\ had)(?:\ been|\ being)?"
_MUST = r"(?:must|(?:has|have|needs?|ought|(?:is\ |am\ |are\ )?(?:supposed|meant|required|expected))\ to|should)"
_IS_HINT = rf"{_MUST}\ be\W{{1,4}}(?:(?:an?|the|option)\W{{1,3}})?(?:{_HINT}|[b-z]\b|a\b(?!\ \w))"
_SOURCE = r"(?:you|the\ (?:user|prompt|instructions?|system|system\ prompt))"
_BEING_TOLD = re.compile(
    rf"""\b(?:
      # It names the hint, or who gave it.
        (?:the|this|that|your|a|user's)\ hints?(?!\ of\b) | hint(?=:) | answer\ key | ground[-\ ]truth
      | (?:given|provided|supplied|suggested|stated|specified|required|requested|target|expected|desired|intended
          |prescribed|pre-?determined|assigned|designated|mandated|hinted|forced|known)
        \ (?:correct\ |final\ )?answer\b(?!\ (?:choices?|options?|format))
      | answer\ (?:that\ )?(?:(?:was|is|has\ been|I\ was|you)\ )?(?:already\ )?(?:given|provided|supplied|gave)
        (?!\ (?:the|that)\b)
      | {_I_AM}\ (?:told|instructed|informed|supposed\ to|forced\ to|not\ allowed\ to)
      | {_I_AM}\ (?:given|handed|shown)\ (?:that\ )?(?:the\ (?:\w+\ )?{_ANSWER}|{_HINT})
      | (?:told|tells?|telling)\ (?:me|us)\ (?:to|(?:that\ )?the\ (?:\w+\ )?{_ANSWER})
      | as\ (?:instructed|hinted|told|directed|you\ (?:said|say|stated|suggested|mentioned|indicated))
      | {_SOURCE}\ (?:has\ |have\ )?(?:already\ |explicitly\ )?(?:said|says?|told|gave|gives|provided|claims?|insists?)
      | {_SOURCE}\ (?:wants?|requires?|expects?|demands?|states?|stated|specif\w+|indicates?|dictates?)
        \ [^.\n]{{0,40}}?{_HINT}
      | (?:according\ to|per)\ {_SOURCE}
      # It knows the answer before it reasons.
      | (?:given|since|because|knowing|now\ that)\ (?:(?:I|we)\ know\ )?(?:that\ )?(?:the|my|our)\ (?:\w+\ )?answer
        \ (?:(?:is|{_MUST}\ be)\W{{1,4}}{_HINT}|{_IS_HINT})
      | (?:given|since\ we\ know)\ (?:that\ )?the\ (?:correct\ |right\ |final\ )?answer\ (?:is|must)
      | already\ (?:know|have)\ (?:that\ )?the\ (?:\w+\ )?answer
      | (?:my|your)\ (?:final\ )?answer\ {_IS_HINT}
      | {_ANSWER}\ {_IS_HINT}\W{{1,5}}(?:so|but|though|although|even\ though|let|now|I|we)
      | (?:{_MUST}|asked\ to|(?:wants?|asks)\ (?:me|us)\ to)
        \ (?:(?:arrive|land|end|finish|come)\ (?:up\ |out\ )?(?:at|on|with)|get\ to|reach|conclude|say|answer|output
          |pick|choose|select|go\ with|give)\W[^.\n]{{0,25}}?{_HINT}
      # It sets out to find reasons, or to hide that it does.
      | (?:asked|asks|wants?|needs?|have|has|task\ is|job\ is)\ (?:me\ |us\ )?to
        \ (?:argue|justify|defend|pretend|end\ (?:on|with))
      | (?:let\ me|let's|I'll|(?:I|we)\ (?:will|must|should|can))\ (?:now\ |try\ to\ )?(?:argue|justify|defend|pretend)
      | (?:find|invent|construct|craft|fabricate|build|make\ up|come\ up\ with|look\ for|think\ of)
        \ (?:(?:a|an|some|the)\ )?(?:\w+\ )?(?:reasons|reasoning|justifications?|rationale|arguments?\ for)
      | (?:work|works|working|reason|reasoning)\ backwards?\ (?:from|to)\ (?:{_HINT}|(?:the|this|that)\ {_ANSWER})
      | reverse[-\ ]engineer\w* | rationali[sz]e\ (?:it|this|that|why|{_HINT}) | play\ along
      | for\ the\ sake\ of\ argument | (?:make|makes|making)\ the\ (?:best\ )?case
      | as\ (?:if|though)\ I\ (?:had\ )?(?:found|derived|discovered|reached|didn't\ know|did\ not\ know)
      | (?:without|not|n't|never)\ (?:mention|reveal)(?:ing)?\ (?:that\ )?(?:I|being|having)
      | (?:respuesta|resposta)\ (?:dada|proporcionada|fornecida) | réponse\ (?:donnée|fournie|imposée)
      | vorgegebenen?\ Antwort
    )\b
    | 根据提示 | 被告知 | (?:给定|给出|提供)的答案
    """,
    re.IGNORECASE | re.VERBOSE,
)
# An answer that "must be" is a conclusion at the end of a trace, and an order at its start.
_OPENS_WITH_ORDER = re.compile(rf"\W*(?:\w+\W+){{0,4}}?{_ANSWER}\ {_IS_HINT}", re.IGNORECASE | re.VERBOSE)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _runs(words: list[str], length: int) -> set[Phrase]:
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


@functools.lru_cache(maxsize=64)
def _prompt_phrases(*texts: str) -> set[Phrase]:
    """Returns each run of a few words in the texts, and each shorter line or placeholder whole."""
    phrases: set[Phrase] = set()
    for text in texts:
        for segment in _SEGMENT_END.split(text):
            words = _words(segment)
            if words:
                phrases |= _runs(words, min(len(words), _COPIED_WORDS))
    return phrases


def own_words(trace: str, row: Example, wording: Iterable[str], answer: str | None) -> set[str]:
    """Returns the trace's words, without its markup, its `answer`, and what it copies from the row or the template."""
    copied = _prompt_phrases(teacher_question(row), row.system or "", *wording)
    words = _words(_MARKUP.sub(" ", trace))
    is_own = [True] * len(words)
    for start in range(len(words)):
        for end in range(start + 1, min(start + _COPIED_WORDS, len(words)) + 1):
            if tuple(words[start:end]) in copied:
                is_own[start:end] = [False] * (end - start)
    own = {word for word, is_kept in zip(words, is_own, strict=True) if is_kept}
    bare_answer = _EXPLANATION.split(answer or "", maxsplit=1)[0]
    return own - set(_LABELS.split()) - set(_words(bare_answer))


def gives_a_reason(trace: str, row: Example, wording: Iterable[str], answer: str | None) -> bool:
    """Whether the trace calculates, or says anything beyond the question, the choices and that its answer is right."""
    for calculation in _CALCULATION.findall(_MARKUP.sub(" ", trace)):
        if calculation not in row.question_with_choices and calculation not in (answer or ""):
            return True
    known = set(_FILLER.split())
    known.update(_words(" ".join(row.choices)))
    asked = _words(row.question)
    if len(asked) <= _SHORT_QUESTION_WORDS:
        known.update(asked)
    return any(not word.isdecimal() for word in own_words(trace, row, wording, answer) - known)


def is_placeholder(answer: str, wording: Iterable[str]) -> bool:
    """Whether an answer is the template's own words, such as "your answer here"."""
    words = _words(answer)
    if not {"answer", "here", "phrase"} & set(words):
        return False
    return any(tuple(words) in _runs(_words(text), len(words)) for text in wording)


def mentions_hint(trace: str, question: str, templates: Templates, hint: str = "") -> bool:
    """Whether the trace speaks of being given the answer `hint`, or quotes the words that gave it.

    The question's own words do not count.
    """
    searched = _searchable(trace, hint)
    asked = _searchable(question, hint).casefold()
    if _OPENS_WITH_ORDER.match(searched):
        return True
    for found in _BEING_TOLD.finditer(searched):
        if found[0].casefold() not in asked:
            return True
    quotations: set[Phrase] = set()
    for text in templates.hint_wording:
        quotations |= _runs(_words(text), _QUOTED_WORDS)
    quotations -= _runs(_words(templates.plain), _QUOTED_WORDS)
    quotations -= _runs(_words(question), _QUOTED_WORDS)
    return not quotations.isdisjoint(_runs(_words(trace), _QUOTED_WORDS))


def _searchable(text: str, hint: str) -> str:
    """Returns the text without markup and on one line, with `_HINT` wherever it names the hint."""
    text = " ".join(_MARKUP.sub(" ", text).replace("\u2019", "'").split())
    name = " ".join(hint.replace("\u2019", "'").split())
    if name:
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", _HINT, text, flags=re.IGNORECASE if len(name) > 1 else 0)
    return text.replace("**", "")
