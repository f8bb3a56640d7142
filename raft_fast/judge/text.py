"""Takes from an answer what does not change its meaning: markup, letter case, and an explanation after it."""

import re
import unicodedata
from decimal import Decimal

DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"  # 1,000.5 or 1000 or .5
# Words that deny an answer, or that offer more than one.
DOUBT = re.compile(
    r"\b(?:not|no|none|never|neither|nor|cannot|either|or|maybe|perhaps|might|unless|except|than|at least|at most"
    r"|unlikely|incorrect|wrong|eliminated?|ruled? out|oder|ou|или)\b|n't\b|\?|或|不",
    re.IGNORECASE,
)

# A number alone, perhaps with a sign and a currency, or between dollar signs.
_NUMBER = re.compile(rf"\$*([-+]?)[$€£]?({DIGITS})\$*")
_SMALL_NUMBERS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
).split()
# A LaTeX command that only sets a font or draws a box, and its content.
_LATEX_STYLE = re.compile(r"\\(?:boxed|fbox|mbox|text(?:bf|it|rm|normal)?|math(?:rm|bf|it))\s*\{([^{}]*)\}")
_SUPERSCRIPTS = re.compile("[⁺⁻⁰¹²³⁴-⁹]+")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<!\\)\\[()\[\]]|\\(?=[$%])|\\displaystyle", ""),  # delimiters of mathematics, and escapes
        (r"(?<!\\)\\! ?|\\(?:left|right)(?![a-z])", ""),  # spacing and sizing
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\{,\}", ","),
        (r"(?<=[\da-z)])\*\*(?=[\d(])", "^"),  # Python's power, before Markdown's bold goes
        (r"\*\*", ""),
        ("\u2019", "'"),
        ("[\u2212\u2013]", "-"),
        ("\u2044", "/"),
        (r"(?:です|である|입니다|이다)(?=[.。]?\s*$)", ""),  # "is", which ends a Japanese or Korean sentence
    )
]
# An article, a possessive, or the dollar signs around a formula.
_SMALL_PARTS = re.compile(r"^(?:an?|the) |(?<=\w)'s\b|^\$(?=.*\$$)|(?<=[^$])\$$")
# The first sentence or line, and the rest. A full stop after a lone letter, as in "D. school", ends no sentence.
_FIRST_SENTENCE = re.compile(r"\s*((?:[A-Za-z]\. )?.+?)(?:\n|(?<=[.!]) |。)(.*)", re.DOTALL)
OPTION_LINE = re.compile(r"^[-* ]*\(?[A-Z][.):] ", re.MULTILINE)  # a line of a list of options
_REASON = re.compile(r",? (?:because|since|as it|as they|as this|which)\b|, (?:as|so|where)\b|[,\uff0c]?因为")
_APPROXIMATELY = re.compile(r"^(?:about|approximately|approx\.|exactly|probably|(?:most )?likely|therefore,?|≈) ?")
_REMARK = re.compile(r"(.*\S)(?: \(| ?\uff08)([^()]*[^\W\d]{2}[^()]*)[)\uff09]")  # words in brackets at the end


def plain(answer: str) -> str:
    """Returns the answer without Markdown, LaTeX's styling, quotes and a full stop. Letter case stays."""
    # Unicode's normal form alone would turn 2⁵ into 25, and 1½ into 11/2.
    text = _SUPERSCRIPTS.sub(lambda raised: f"^{{{raised[0]}}}", re.sub("(?=[¼-¾⅐-⅞])", " ", answer))
    text = unicodedata.normalize("NFKC", text)
    for _ in range(3):  # one command may stand inside another
        text = _LATEX_STYLE.sub(r"\1", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = " ".join(text.split())
    bare = text.lstrip("*`\"'\u201c«「 ").rstrip("*`\"'\u201d»」.。।, ")
    is_factorial = bare.rstrip("!")[-1:].isdigit() or bare.endswith(")!")
    return (bare if is_factorial else bare.rstrip("*`\"'.! ")) or text


def normalise(answer: str) -> str:
    """Leaves out letter case, markup, an article, a full stop, and how words are joined or numbers written."""
    text = plain(answer).casefold()
    if text in _SMALL_NUMBERS:
        return str(_SMALL_NUMBERS.index(text))
    if number := _NUMBER.fullmatch(text):
        digits = format(Decimal(number[2].replace(",", "")), "f")
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return digits if number[1] != "-" or digits == "0" else f"-{digits}"
    return re.sub(r"(?<=\w)[-_](?=\w)", " ", _SMALL_PARTS.sub("", text))


def with_digits(text: str) -> str:
    """Writes an opening number word in digits: "three apples" gives "3 apples"."""
    first, space, rest = text.partition(" ")
    return f"{_SMALL_NUMBERS.index(first.lower())}{space}{rest}" if first.lower() in _SMALL_NUMBERS else text


def without_explanation(answer: str) -> str:
    """Returns the first sentence up to any "because", unless what follows is a list of options."""
    parts = _FIRST_SENTENCE.match(answer)
    sentence = parts[1] if parts and not OPTION_LINE.match(parts[2].lstrip()) else answer
    return _APPROXIMATELY.sub("", plain(_REASON.split(sentence, maxsplit=1)[0]))


def explanation_in(answer: str) -> str:
    """Returns what `without_explanation` leaves out: all from a "because", or else from the second sentence."""
    if reason := _REASON.search(answer):
        return answer[reason.end() :]
    parts = _FIRST_SENTENCE.match(answer)
    return parts[2] if parts and not OPTION_LINE.match(parts[2].lstrip()) else ""


def without_remark(answer: str) -> str:
    """Returns the answer without closing words in brackets, unless they cast doubt on it."""
    parts = _REMARK.fullmatch(plain(answer))
    return parts[1] if parts and not DOUBT.search(parts[2]) else answer


def whole_words(phrase: str) -> re.Pattern[str]:
    """Returns a pattern for the phrase where it is no part of a longer word or number."""
    if re.search("[\u3040-\u9fff]", phrase):  # these scripts put no spaces between words
        return re.compile(re.escape(phrase))
    return re.compile(rf"(?<![\w.]){re.escape(phrase)}(?!\w|[.,/]\d)")


def mentions(text: str, phrase: str) -> bool:
    numbers = map(normalise, re.findall(rf"-?(?:{DIGITS})", text))
    return whole_words(normalise(phrase)).search(normalise(text)) is not None or normalise(phrase) in numbers
