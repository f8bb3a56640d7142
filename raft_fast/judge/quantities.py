"""Compares numbers and formulas by value, with their units. Plain numbers need no algebra, and get none."""

import re
from fractions import Fraction
from typing import NamedTuple

from raft_fast.judge.symbolic import equal_expressions
from raft_fast.judge.text import DIGITS, DOUBT, plain, with_digits, without_remark

_LONGEST = 400  # characters of a formula
_EXACT_DECIMALS = 6  # a decimal that agrees to so many places is the value, as in math-verify

# kind: {a unit's names: its size}. Any other word after a number, such as "apples", is a unit of no known kind.
_MEASURES = {
    "length": {
        "mm millimeter": "0.001",
        "cm centimeter 厘米": "0.01",
        "m meter 米": "1",
        "km kilometer 千米 公里": "1000",
    },
    "imperial length": {"in inch inche": "1", "ft foot feet": "12", "yd yard": "36", "mi mile": "63360"},
    "mass": {"mg milligram": "0.001", "g gram 克": "1", "kg kilogram 千克 公斤": "1000"},
    "imperial mass": {"oz ounce": "1", "lb pound": "16"},
    "volume": {"ml milliliter": "0.001", "l liter 升": "1"},
    "time": {
        "s sec second 秒": "1",
        "min minute 分钟": "60",
        "h hr hour 小时": "3600",
        "day 天": "86400",
        "week": "604800",
    },
    "calendar": {"month": "1", "year": "12"},
    "dollars": {"¢ cent": "0.01", "$ dollar usd": "1"},
    "euros": {"€ euro": "1"},
    "angle": {"° deg degree 度": "1"},
    "share": {"% percent": "0.01"},
}
_UNITS = {
    name: (kind, Fraction(size))
    for kind, units in _MEASURES.items()
    for names, size in units.items()
    for name in names.split()
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8}
_FUNCTIONS = "sqrt|pi|a?(?:sin|cos|tan)h?|cot|csc|log|ln|exp"

_TO_LATEX = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\^ ?\{? ?\\circ ?\}?|\\degree", "°"),
        (r"^\$+([^$]+)\$+(?=[^$]*$)", r"\1"),  # dollar signs around a formula, and not before a price
        (r"^-([$€£¥₹]) ?", r"\1-"),
        (r"(?<![\d,.])\d{1,3}(?: \d{3})+(?![\d/])", lambda digits: digits[0].replace(" ", "")),  # 1 000
        (r"\\[dtc]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"√ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
        (rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
        (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"^[A-Za-z] ?= ?(?=[^=A-Za-z]+(?: [A-Za-z ]+)?$)", ""),  # "x = 5", which needs no algebra
    )
]
_SYMBOLS = str.maketrans(
    {"π": r"\pi ", "∞": r"\infty ", "\xd7": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup "}
)
_QUANTITY = re.compile(
    rf"""(?P<currency>[$€£¥₹])?\ ?
        (?P<value>.+?)
        (?:\ ?(?P<scale>{"|".join(_SCALES)})s?)?
        (?P<unit>
            \ ?[%°¢$€£](?:\ ?[^\W\d]++)*+                         # a sign: 5%, 20°C
          | (?: (?<=[\d}}])\ ?(?:[kcm]m|[km]g|ml|ft|mph|lbs?)\b   # a short unit, perhaps with no space: 3km
              | (?<=[\d}}a-z)])\ (?!and\b|or\b)[^\W\d_]{{3,}}+    # a word: 18 eggs
              | (?<=\d)\ (?:[mgshlLNJWVK]|in|oz|hr|mi|yd|mL|Hz|sq\.?|[ap]\.?m)\b
              | \ ?[\u3040-\ud7af]++)                             # a Chinese, Japanese or Korean counter
            (?:[ /.'-]*[^\W\d_]++)*+ (?:\^\{{?[23]\}}?)?          # more of it: km per hour, cm^2
        )?""",
    re.VERBOSE,
)
# Words after a number that change its value, and so are no unit.
_NOT_A_UNIT = re.compile(
    r"\b(?:squared|cubed|factorial|hal(?:f|ves)|thirds?|quarters?|(?:four|fif|six|seven|eigh|nin|ten)ths?|negative"
    rf"|below|plus|minus|{'|'.join(_SCALES)})\b|[十百]|千$"
)
# A decimal, a fraction, or a whole number with a fraction.
_PLAIN_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>(?:{DIGITS})(?:[eE][-+]?\d{{1,3}})?)"
    r"|(?:(?P<whole>\d+)(?: |(?=\\)))?(?:(?P<a>\d+) ?/ ?(?P<b>\d+)|\\[dt]?frac\{(?P<c>\d+)\}\{(?P<d>\d+)\}))"
)
# LaTeX's commands, and the words that join several values: what is left must hold no word.
_MATHEMATICAL_WORDS = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\b(?:and|or|infinity)\b")
_WORD = re.compile(r"[A-Za-z]{4}|(?:^| )[A-Za-z]{2,} [A-Za-z\d]|(?:^| )[A-Za-z]{3}(?: |$)|[^.]\. [A-Z]|[^\x20-\x7e°]")
# Names that only look like arithmetic: C++, 737-800, DC-10, A320, a date, a version, a time of day.
_CODE = re.compile(r"[A-Z]+[-+]+|\d+(?:-\d+)+|[A-Z]+[-/ ]?[A-Z]*-?\d[\w/ -]*|\d+([/.])\d+\1\d+|\d\d?:\d\d(?::\d\d)?")


class _Quantity(NamedTuple):
    value: str  # LaTeX
    scale: int
    unit: str  # empty if there is none


def _read_quantity(answer: str) -> _Quantity | None:
    """Returns None for what is no number or formula."""
    if len(answer) > _LONGEST:
        return None
    text = with_digits(plain(without_remark(answer)))
    for pattern, replacement in _TO_LATEX:
        text = pattern.sub(replacement, text)
    if not (parts := _QUANTITY.fullmatch(text.translate(_SYMBOLS).strip())):
        return None
    value, unit = parts["value"].strip(), (parts["unit"] or "").strip().casefold()
    if DOUBT.search(unit) or _NOT_A_UNIT.search(unit) or _CODE.fullmatch(value):
        return None
    if _WORD.search(_MATHEMATICAL_WORDS.sub("+", value)) or not re.search(
        r"[\d\\+^=<>]|\b[a-z] ?[-/*] ?[a-z]\b", value
    ):
        return None
    unit = re.sub(r"(?<=\w\w)s\b|[{}]", "", unit).replace("metre", "meter").replace("litre", "liter")
    return _Quantity(value, _SCALES.get(parts["scale"], 1), parts["currency"] or unit)


def is_mathematics(answer: str) -> bool:
    return _read_quantity(answer) is not None


def _number(text: str) -> Fraction | None:
    if not (parts := _PLAIN_NUMBER.fullmatch(text)):
        return None
    if parts["decimal"]:
        size = Fraction(parts["decimal"].replace(",", ""))
    elif denominator := int(parts["b"] or parts["d"]):
        size = int(parts["whole"] or 0) + Fraction(int(parts["a"] or parts["c"]), denominator)
    else:
        return None
    return -size if parts["sign"] == "-" else size


def _decimal_places(text: str) -> int:
    """Of a decimal that may be a rounded value: 0 for any other text, and for one with a single digit, as 0.3."""
    decimal = re.fullmatch(r"-?[\d,]*\.(\d+)", text)
    return len(decimal[1]) if decimal and len(text.lstrip("-0.").replace(".", "")) > 1 else 0


def _equal_values(given: _Quantity, label: _Quantity, factor: Fraction = Fraction(1)) -> bool | None:
    """Whether `factor` times the one is the other. None if one may be the other, rounded."""
    factor *= Fraction(given.scale, label.scale)
    first, second = _number(given.value), _number(label.value)
    if first is None or second is None:
        formula = given.value if factor == 1 else rf"\frac{{{factor.numerator}}}{{{factor.denominator}}}({given.value})"
        places = [_decimal_places(each.value) for each in (given, label)]
        return formula == label.value or equal_expressions(formula, label.value, max(places))
    if first * factor == second:
        return True
    for rounded, error in ((given, abs(first - second / factor)), (label, abs(first * factor - second))):
        if (places_kept := _decimal_places(rounded.value)) and error < Fraction(1, 10**places_kept):
            is_endless = "/" in given.value + label.value or "frac" in given.value + label.value
            return True if is_endless and places_kept >= _EXACT_DECIMALS else None
    return False


def _other_readings(given: _Quantity, label: _Quantity) -> bool:
    """Whether two unequal quantities may still be meant as the same."""
    for one, other in ((given, label), (label, given)):
        if one.scale > 1 and one.value == other.value:  # the question may ask "how many millions?"
            return True
        if re.fullmatch(rf"{re.escape(other.value)} ?(?:[A-Za-z]{{1,3}}|!+)", one.value):  # a unit, or an exclamation
            return True
        if one.unit == "°" and "\\pi" in other.value:
            return True
        number, other_number = _number(one.value), _number(other.value)
        if other_number is None:
            continue
        swapped = one.value.translate(str.maketrans(",.", ".,"))  # much of the world writes 1.000,5
        if _number(swapped) == other_number:
            return True
        if one.value[-1:] in "kK" and _number(one.value[:-1]) == other_number / 1000:
            return True
        if number is not None and one.unit in _UNITS and not other.unit:  # the question may name another unit
            kind, size = _UNITS[one.unit]
            if any(number * size == other_number * each for of_kind, each in _UNITS.values() if of_kind == kind):
                return True
    return False


def equal_in_value(answer: str, label: str) -> bool | None:
    """Compares two numbers or formulas. None if either is neither, or if it is in doubt."""
    given, wanted = _read_quantity(answer), _read_quantity(label)
    if given is None or wanted is None:
        return None
    if given.unit and wanted.unit and given.unit != wanted.unit:
        (kind, size), (wanted_kind, wanted_size) = (_UNITS.get(q.unit, (q.unit, Fraction(1))) for q in (given, wanted))
        return _equal_values(given, wanted, size / wanted_size) if kind == wanted_kind else None
    verdict = _equal_values(given, wanted)
    is_percent = [_UNITS.get(each.unit, ("",))[0] == "share" for each in (given, wanted)]
    if verdict is False and is_percent[0] != is_percent[1]:  # 25% is 25, and it is 0.25
        verdict = _equal_values(given, wanted, Fraction(1, 100) if is_percent[0] else Fraction(100))
    if verdict and " or " in given.value and not re.search(r",| or | and |\\pm|\\cup", wanted.value):
        return None
    is_hedged = " or " in given.value and _number(wanted.value) is not None
    return None if verdict is False and (is_hedged or _other_readings(given, wanted)) else verdict
