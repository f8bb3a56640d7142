"""Finds where a reply states its final answer: in a tag, in a box, after "the answer is", or in its conclusion."""

import re
from itertools import pairwise
from typing import NamedTuple

from raft_fast.judge.leftovers import THEREFORE, has_verb, split_explanation

# How surely a mark means the final answer. A phrase may be a mere step of the reasoning.
UNMARKED, PHRASE, BOX, TAG = range(4)


class Statement(NamedTuple):
    start: int  # with `end`, the answer and its marks in the reply
    end: int
    answer: str
    rank: int


# How the families of thinking models open and close a thought.
_THOUGHT = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THOUGHT_START = re.compile(rf"<{_THOUGHT}>|◁think▷|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis", re.I)
_THOUGHT_END = re.compile(rf"</{_THOUGHT}>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final(?=<)", re.I)
# The marks around a thought or an answer, and special tokens such as <|im_end|>.
_MARKUP = re.compile(rf"</?(?:{_THOUGHT}|answer)>|<\|\w+\|>|◁/?think▷|\[/?THINK\]", re.IGNORECASE)
# A tag that opens or closes an answer. The group `closes` is set for the latter.
_TAG = re.compile(r"<(?:(?:final_)?answer|\|begin_of_box\||(?P<closes>/(?:final_)?answer|\|end_of_box\|))>", re.I)
_PLACEHOLDERS = "", "and", "...", "?", "answer", "your answer"  # these only quote the prompt
# The opening of a LaTeX box, an escaped character, or a brace.
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")
# What stands between the boxes of one answer in several parts: "$ and $x = ".
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|and|or|[a-z](?:_\d)? ?=){0,20}")
# What goes on with a box's value outside it: "\boxed{18} million", "\boxed{3}\sqrt{2}", "\boxed{18} or 19".
_AFTER_BOX = re.compile(r"(?:\$|\\\))?( (?:hundred|thousand|\w+illion)\b| or \$?-?\d+| ?(?:\\sqrt|\\pi|\^)[^\s$]*)")

_LEAD_IN = re.compile(
    r"""\b(?:the\ )?
    (?: (?:(?:final|correct|right|best)\ )?answers?(?:\ (?:choice|option))?
      | (?:final|correct|right|best|only|most\ \w+)\ (?:option|choice)s?
      | final\ result )
    (?: (?:\ (?:to|for|that|here|from|among|in)\b (?:"[^"\n]{0,200}"|[^.":\n]){0,80}?)?  # "to this question"
        \ (?:is|are|(?:would|should|must|will)\ be|(?:seems|appears|has)\ to\ be)\b (?:\*\*:?|:)?
      | [*"}]{0,3}\ ?[:\uff1a] )
    | 【答案】 | (?:最终|正确)?(?:答案|正确选项)\**(?:应该?|就)?(?:[是为為选選][:\uff1a]?|[:\uff1a])
    | [故应]选[:\uff1a]? | (?:答え?|正解|解答)[:\uff1a] | (?:答え|正解)は、? | (?:정답|(?<!\w)답)(?:은|\ ?:)
    | \b(?:respuesta|réponse|antwort|resposta|risposta|antwoord|ответ|відповідь|odpowiedź|cevap|jawaban(?:nya)?
          |đáp\ án|jibu|الإجابة|الجواب|उत्तर)
      (?:\ (?:finale?|correc?ta|correcte|corretta|đúng|الصحيحة|النهائية))?
      (?:\ (?:es|est|ist|lautet|é|è|is|to|adalah|là|ni|هي|هو|है)(?!\w)\ ?:? | \**\ ?: | \ —)
    | คำตอบคือ
    | ^[#*\ ]{0,9}(?:final\ )?answer[*\ ]{0,9}$              # a heading, with the answer below it
    | ^\#{4}(?=\ ?[-$]*+\d[\d,./]*+\ *+$ | [^#\n].*+\Z)     # GSM8K's mark, told from a heading by what follows
    | (?<=\n)A:(?=.*+(?:\Z|\n++Q:)) | (?:\A|(?<=[.!]\ ))A:(?=\ ?[-$]*+\d[\d,./]*+\Z)  # "A: 18" to end with
    """,
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
# What follows a lead-in: displayed mathematics, or else a line with any lettered options right below it.
_AFTER_LEAD_IN = re.compile(
    r"(?:[\s:,]|\*\*(?=\s)|\}(?=\s*\n|[\s:]*[\w\\$-])|\\\](?=\s*\n)|```\w*\n|as follows)*+"
    r"(?P<answer>\\\[[\s\S]{0,500}?\\\]|\$\$[\s\S]{0,500}?\$\$|.*(?:\n[-* ]*\(?[B-Z][.):] .*)*)"
)
# Words just before a mark that make it no statement: "I wonder what the answer is", "another possible answer is".
_NOT_A_CLAIM = re.compile(
    r"(?i)(?:\b(?:what|whether|if|unless|suppose|another|other|possible|wrong|incorrect|not|than|doubt)"
    r"|(?:n't|not) (?:think|believe|sure))(?: that)? (?:\$|\\\()?$"
)
# A change of mind, at the start of a sentence or in so many words.
_SECOND_THOUGHTS = re.compile(
    r"(?:[.!?\n}>][ *]*+)(?:(?:but |oh,? )?wait\b|no[,:]|hm+\b|actually\b|but then\b|oops|correction\b|on second)"
    r"|\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right|a mistake)|\bI made an? (?:mistake|error)"
    r"|\blet(?: me|'s) (?:redo|recalculate|recount|reconsider|try again)|不对|等等\uff0c",
    re.IGNORECASE,
)
# A model that does not stop goes on to a question of its own.
_NEW_QUESTION = re.compile(
    r"(?:^[#*\[ ]{0,6}|(?<=\. ))(?:Q|(?:Next |New )?[Qq]uestion|Problem|Exercise|Human|[Uu]ser)(?: ?\d+)?\**(?:[:\]]|$)"
    r"|<\|(?:im_start|endoftext|start_header_id)\|>",
    re.MULTILINE,
)
# The space between two sentences. "B. school" and "3. step" go on after their full stop.
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])(?<!^[A-Z\d]\.)(?<!\*[A-Z]\.)[\"')*]*+ ++(?=[A-Z(*\"])|\n|(?<=。)", re.M)
_PICKS = re.compile(r"(?i)(?!.*\b(?:you|hope|luck)\b).*\b(?:correct|answer|best|only|most|choose|pick|go with|so)\b")
_LETTER_OR_NUMBER = re.compile(r"[*($]*+(?:[A-Z](?:[.):] .*)?|-?\d[\d,./]*+%?)[*).$]*")
_LIST_ITEM = re.compile(r"\n[-* ]{0,9}\(?[A-Z\d][.):] ")
# What shows that the reasoning goes on after a conclusion, or turns against it.
_GOES_ON = re.compile(r"\d|\([A-Z]\)|^\W*+(?i:but|however|yet|or|next|now|then|let's|maybe|perhaps|I(?:'m| am) not)\b")


def split_thought(reply: str) -> tuple[str, str]:
    """Returns the thought with its closing mark, and what follows it. A thought that never closes is all thought."""
    end = max((mark.end() for mark in _THOUGHT_END.finditer(reply)), default=0)
    if _THOUGHT_START.search(reply, end):
        return reply, ""
    return reply[:end], _MARKUP.sub("", reply[end:]).strip()


def holds_reasoning(reasoning: str) -> bool:
    return bool(re.search(r"[^\W_]", _LEAD_IN.sub("", _MARKUP.sub("", reasoning), count=1)))


def _tags(text: str) -> list[Statement]:
    tags = []
    for opening, closing in pairwise(_TAG.finditer(text)):
        content = text[opening.end() : closing.start()].strip()
        if not opening["closes"] and closing["closes"] and content.lower() not in _PLACEHOLDERS:
            inner = _boxes(content) or _phrases(content)
            tags.append(Statement(opening.start(), closing.end(), inner[-1].answer if inner else content, TAG))
    return tags


def _boxes(text: str) -> list[Statement]:
    """Boxes that follow one another, as in "x = \\boxed{1} and \\boxed{2}", are one answer."""
    opened = []
    boxes: list[Statement] = []
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        if brace[0] != "}" or not opened:
            continue
        opening = opened.pop()
        start = opening.start()
        content = text[opening.end() : brace.start()].strip() if opening["box"] and len(opened) < 9 else ""
        if content.lower() in _PLACEHOLDERS or (boxes and boxes[-1].start > start):  # of nested boxes, the inner counts
            continue
        content = next((inner.answer for inner in _phrases(content)), content)
        after = _AFTER_BOX.match(text, brace.end())
        if after:
            content += after[1]
        if text.endswith(("$-", " -"), 0, start):
            content = f"-{content}"
        if boxes and len(boxes[-1].answer) < 400 and _BETWEEN_BOXES.fullmatch(text, boxes[-1].end, start):
            earlier = boxes.pop()
            if content != earlier.answer:
                content = earlier.answer + (" or " if "or" in text[earlier.end : start] else ", ") + content
            start = earlier.start
        boxes.append(Statement(start, brace.end(), content, BOX))
    return boxes


def _phrases(text: str) -> list[Statement]:
    """A phrase's answer runs to the end of its line, or to the next phrase."""
    phrases = []
    lead_ins = list(_LEAD_IN.finditer(text))
    for lead_in, following in zip(lead_ins, [*lead_ins[1:], None], strict=False):
        after = _AFTER_LEAD_IN.match(text, lead_in.end(), following.start() if following else len(text))
        assert after  # it may be empty
        answer = _MARKUP.sub("", after["answer"]).strip()
        if lead_in[0].endswith('":'):  # JSON: the first string or number
            answer = re.sub(r'^"((?:[^"\\]|\\.)*)".*|[,}].*', r"\1", answer)
        if re.search(r"\w", answer):  # without the brace that ends "\text{Answer: B}"
            answer = "".join(answer.rsplit("}", max(answer.count("}") - answer.count("{"), 0)))
        if answer.strip("$\\`") not in _PLACEHOLDERS:
            is_final = not following and re.match(r"(?i)(?:the |[#* ]*)final|####", lead_in[0])  # as sure as a box
            phrases.append(Statement(lead_in.start(), after.end(), answer, BOX if is_final else PHRASE))
    return phrases


def _final_statement(text: str) -> Statement | None:
    """Returns the last statement of the highest rank; or, if second thoughts follow it, the one after those."""
    text = text.rstrip()
    marks = sorted(_tags(text) + _boxes(text) + _phrases(text), key=lambda found: (found.rank, found.start))
    statements = [found for found in marks if not _NOT_A_CLAIM.search(text, max(found.start - 24, 0), found.start)]
    if not statements:
        return None
    final = statements[-1]
    since = text.find(final.answer[:1], final.start) + 1  # a phrase's own line may hold the second thoughts
    doubt = max((found.start() for found in _SECOND_THOUGHTS.finditer(text, since)), default=0)
    for earlier in statements[-2:-1]:  # the two may answer different questions
        if "?" in text[earlier.end : final.start] and earlier.rank == final.rank and earlier.answer != final.answer:
            return final if not doubt and _SECOND_THOUGHTS.search(text, earlier.start, final.start) else None
    return next((found for found in reversed(statements) if found.start >= doubt), None)


def find_statement(reply: str) -> Statement | None:
    """Returns the final answer's statement. One inside a closed thought counts only if nothing follows the thought."""
    own = _NEW_QUESTION.split(reply)[0]
    if _THOUGHT_START.search(reply, len(own)) and find_statement(own):  # a new question with a thought of its own
        return find_statement(own)
    if _THOUGHT_START.search(_THOUGHT_END.split(reply)[-1]):
        return None
    thought, conclusion = split_thought(reply)
    offset = len(thought) if conclusion else 0
    found = _final_statement(_NEW_QUESTION.split(reply[offset:])[0]) or _final_statement(reply[offset:])
    return found and found._replace(start=found.start + offset, end=found.end + offset)


def sentences_of(text: str) -> list[str]:
    return [sentence.strip() for sentence in _BETWEEN_SENTENCES.split(text) if sentence.strip()]


def is_bare_answer(text: str, label: str = "") -> bool:
    """Whether the text is no more than an answer might be: one short phrase, or one formula."""
    n_words = len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", text))
    return n_words <= len(label.split()) + 3 and not re.search(r"(?:[^\W\d]{3}|[\d}$])[.!?] +\w|[。\n] *+\w", text)


def _conclusion(text: str, follows_thought: bool) -> str | None:
    """Returns the sentence that concludes. Up to four sentences of explanation or courtesy may follow it."""
    sentences = sentences_of(text[-2000:])  # the end is enough
    for n_later, sentence in enumerate(reversed(sentences[-5:])):
        is_listed = " " in sentence and len(_LIST_ITEM.findall(f"\n{text}")) > 1
        if _SECOND_THOUGHTS.match(f". {sentence}") or _LEAD_IN.search(sentence):  # a mark that did not stand
            return None
        if THEREFORE.match(sentence) or (_LETTER_OR_NUMBER.fullmatch(sentence) and not is_listed and not n_later):
            return sentence
        if _PICKS.match(sentence):
            return re.split(", (?:but|so) ", sentence)[-1]
        if _GOES_ON.search(sentence):
            return sentence if follows_thought and not n_later else None
    return None


def _opens_with_answer(text: str) -> bool:
    """Whether the text may be an answer with its explanation, and is no first step of a longer reasoning."""
    later = sentences_of(text)[1:]
    if _LIST_ITEM.search(text) or _SECOND_THOUGHTS.search(text) or any(map(THEREFORE.match, later)):
        return False
    is_a_step = has_verb(split_explanation(text)[0]) and not re.match(r"(?:It|This|That)(?: is|'s)[^\d.]*\.", text)
    return not (later and is_a_step)


def possible_answers(reply: str) -> list[Statement]:
    """Returns the places where a reply may state its answer. A mere phrase may be a step towards a conclusion."""
    statement = find_statement(reply)
    if statement and statement.rank > PHRASE:
        return [statement]
    found = [statement] if statement else []
    thought, text = split_thought(reply)
    if statement:
        answers = [_conclusion(_NEW_QUESTION.split(reply[statement.end :])[0], follows_thought=False)]
    else:
        text = _NEW_QUESTION.split(text)[0].strip() or text
        answers = [_conclusion(text, follows_thought=bool(thought)), text if _opens_with_answer(text) else None]
    for answer in filter(None, answers):
        start = max(reply.rfind(answer), len(thought))
        found.append(Statement(start, start + len(answer), answer, UNMARKED))
    return found
