"""Takes from an answer the ways of writing that do not change its meaning, such as markup and letter case."""

import functools
import re
import unicodedata
from fractions import Fraction

DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"  # 1,000.5 or 1000 or .5
NUMBER_WORDS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety""".split()  # noqa: SIM905
_VALUES = dict(zip(NUMBER_WORDS, [*range(20), *range(20, 100, 10)], strict=True))
_ONES = "|".join(NUMBER_WORDS[1:10])
_SPELLED = re.compile(rf"(?i)({'|'.join(NUMBER_WORDS)})(?:(?<=ty)[- ]({_ONES}))?(?= |$)(?!(?<=ty) second\b)")

# A LaTeX command that only sets a font or draws a box, and its content.
_LATEX_STYLE = re.compile(r"\\(?:boxed|fbox|mbox|text(?:bf|it|rm|normal)?|math(?:rm|bf|it)) ?\{([^{}]*)\}")
_REWRITES = (
    (r"\$\$|(?<!\\)\$(?! )((?:[^$\\]|\\.)+)(?<! )\$(?!\d)|^\$ ([^$]+)\$$", r"\1\2"),  # around a formula, not a price
    (r"(?<!\\)\\[()\[\]]|\\(?=[$%])|\\displaystyle", ""),  # delimiters of mathematics, and escapes
    (r"(?<!\\)\\! ?|\\(?:left|right)(?![a-z])", ""),  # spacing and sizing
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\{,\}", ","),
    (r"\\geq?(?![a-z])|>=", "≥"),
    (r"\\leq?(?![a-z])|<=", "≤"),
    (r"^(?:\\neq?|!=)\.?$", "≠"),
    (r"(?<=[\da-z)])\*\*(?=[\d(])", "^"),  # Python's power, before Markdown's bold goes
    (r"\*\*|[`✅✔✓]", ""),
    (r"(?:です|である|입니다|이다)(?=[.。]?\s*$)", ""),  # "is", which ends a Japanese or Korean sentence
)
_LOOKALIKES = str.maketrans("\u2019\u2212\u2013\u2044", "'--/")
# A word whose letter case is its meaning: a genotype (Aa, AABB), or a symbol (mW, Co2).
_SYMBOL = re.compile(r"\b(?:(?i:([a-z])\1)+\b|(?!\w*[a-z]{3})\w*(?:[a-z][A-Z]|[A-Z][a-z]\d))")


@functools.lru_cache(maxsize=1024)
def plain(answer: str) -> str:
    """Returns the answer without Markdown, LaTeX's styling, quotes and a full stop. Letter case stays."""
    # Unicode's normal form alone would turn 2⁵ into 25, and 1½ into 11/2.
    text = re.sub("[⁺⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", " ".join(answer.split()))
    text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text)).translate(_LOOKALIKES)
    for _ in range(3):  # one command may stand inside another
        text = _LATEX_STYLE.sub(r"\1", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = " ".join(text.split())
    bare = text.lstrip("*\"'\u201c«「 ").rstrip("*\"'\u201d»」.。।, ")
    if not re.search(r"[\d)]$", bare.rstrip("!")):  # after a number, it may be a factorial
        bare = bare.rstrip("*\"'.! ")
    return bare or text.removesuffix(".") or text


def with_digits(text: str) -> str:
    """Writes an opening number below 100 in digits: "twenty-five apples" gives "25 apples"."""
    spelled = _SPELLED.match(text)
    if spelled is None:
        return text
    return str(sum(_VALUES.get(word.lower(), 0) for word in spelled.groups(""))) + text[spelled.end() :]


def normalise(answer: str) -> str:
    """Leaves out letter case, markup, an article, a full stop, and how words are joined or numbers written."""
    text = plain(answer).casefold()
    number = re.fullmatch(rf"([-+]?)[$€£]?(?=.{{1,400}}$)({DIGITS})", with_digits(text))
    if number:
        return str(Fraction(number[1] + number[2].replace(",", "")))
    text = re.sub(r"^(?:an?|the) |(?<=\w)'s\b", "", text)
    return re.sub(r"(?<=\w)[-_](?=\w)", " ", text)


def differs_in_a_symbol(first: str, second: str) -> bool:
    """Whether letter case tells two texts apart, as it does Co and CO, or mW and MW. "Paris" and "PARIS" are one."""
    if set(re.findall(r"[A-Za-z]+", plain(first))) == set(re.findall(r"[A-Za-z]+", plain(second))):
        return False
    return len(plain(first)) <= 2 or bool(_SYMBOL.search(f"{plain(first)} {plain(second)}"))


def whole_words(phrase: str) -> re.Pattern[str]:
    """Returns a pattern for the phrase, in any case and however its words are joined, unless it is part of a word."""
    words = "(?:'s)?[-_ ]".join(map(re.escape, re.split("[-_ ]", phrase)))
    if re.search("[\u3040-\u9fff]", phrase):  # these scripts put no spaces between words
        return re.compile(words)
    return re.compile(rf"(?<![\w.-]){words}(?!\w|[.,/]\d)", re.IGNORECASE)


def mentions(text: str, phrase: str) -> bool:
    numbers = map(normalise, re.findall(rf"-?(?:{DIGITS})", text))
    return whole_words(normalise(phrase)).search(normalise(text)) is not None or normalise(phrase) in numbers
