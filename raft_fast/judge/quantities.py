"""Compares numbers and formulas by value, with their units. Plain numbers need no algebra, and get none."""

import re
from decimal import Decimal
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from raft_fast.judge.leftovers import are_counted_things, stem, without_lead
from raft_fast.judge.symbolic import equal_expressions
from raft_fast.judge.text import DIGITS, plain, with_digits

_LONGEST = 400  # characters of a formula
# A row for each kind of measure. Each unit has its names, and its size in the row's first unit.
_MEASURES = """m meter metre 米 1, cm centimeter centimetre 厘米 0.01, millimeter 0.001, kilometer kilometre 公里 1000;
    in inch inches 1, ft foot feet 12, yd yard 36, mi mile 63360; oz ounce 1, lb lbs pound 16;
    g gram 克 1, milligram 0.001, kilogram Kg 千克 公斤 1000; L l liter litre 升 1, ml milliliter millilitre 0.001;
    s sec second 秒 1, min minute 分钟 60, h hr hrs hour 小时 3600, day 天 86400, week 604800; month 1, year 12;
    $ dollar usd 1, ¢ cent 0.01; € euro 1; £ 1; ¥ 1; ₹ 1; % percent 1; ° deg degree 度 1; rad radian 1;
    C celsius 1; F fahrenheit 1; K kelvin 1; W watt 1; V volt 1; A amp ampere 1; J joule 1; N newton 1; Ω ohm 1;
    Hz 1; Pa 1; eV 1; mol 1; cal 1; atm 1; psi 1; mph 1; sq 1; am AM 1; pm PM 1; gal gallon 1; kWh 1; kcal 1;
    rpm 1; bpm 1; KB 1; MB 1; GB 1; dB 1; ppm 1; hp 1; ha 1; cc 1; T tesla 1; H 1; Wb 1; bar 1; yen 1; yuan 1"""
_PREFIXES = {"n": "1e-9", "μ": "1e-6", "m": "1e-3", "k": "1e3", "M": "1e6", "G": "1e9"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8}
_UNITS: dict[str, tuple[str, Fraction]] = {}  # by each name of a unit: its base unit, and its size in that
for _base, _prefix in product(("m", "g", "s", "L", "W", "V", "A", "J", "N", "F", "Ω", "Hz", "Pa", "eV"), _PREFIXES):
    _UNITS[_prefix + _base] = (_base, Fraction(_PREFIXES[_prefix]))
for _measure in _MEASURES.split(";"):
    for *_names, _size in map(str.split, _measure.split(",")):
        _names += [stem(name) for name in _names if len(name) > 3]
        _UNITS |= dict.fromkeys(_names, (_measure.split()[0], Fraction(_size)))
_SHORT_UNITS = "|".join(name for name in _UNITS if name.isalpha() and len(name) <= 3)
_TO_LATEX = (
    (r"\^ ?\{? ?\\circ ?\}?|\\degree", "°"),
    (r"^(?:≈|\\approx) ?|(?<=[a-z]{3}) (?:in|for|on|after) \d+ [a-z]+s$", ""),  # "crates in 2 trucks"
    (r"^-([$€£¥₹]) ?", r"\1-"),
    (r"(?<![\d,.])(\d{1,3}) (\d{3})(?: (\d{3}))?(?: (\d{3}))?(?![\d/])", r"\1\2\3\4"),  # 1 000
    (r"\\[dtc]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"^(-?)(\d+) (\d+)/(\d+)", r"\1(\2+\\frac{\3}{\4})"),  # 3 1/2
    (r"√ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])(sqrt|pi|a?(?:sin|cos|tan)h?|cot|csc|log|ln|exp)(?![A-Za-z])(?!(?<!pi)$)", r"\\\1"),
    (r"(?<=\d) ?\\mu ?(?=[A-Zmgs]$)", " μ"),
    (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<=\d) ?(?:\\times|\\cdot|[x*]) ?10\^(?:\{([-+]?\d{1,3})\}|([-+]?\d{1,3}))(?= ?[A-Za-z]|$)", r"e\1\2"),
    (r"^(?:[-+*/()\d .,$x=]|\\times|\\cdot|\\div)*\d\)? ?= ?(?=[-$\d.,/%]+(?: [^=]*)?$)", ""),  # the sum in "2+3 = 5"
)
_COMMANDS = {"π": "pi", "∞": "infty", "\xd7": "times", "·": "cdot", "÷": "div", "±": "pm", "≤": "le", "≥": "ge"}
_SYMBOLS = {ord(sign): f"\\{name} " for sign, name in [*_COMMANDS.items(), ("\u222a", "cup")]}
_QUANTITY = re.compile(
    rf"""(?:(?P<variable>[A-Za-z])\ ?=\ ?(?=[$]?[-.\d]+(?:$|\ [A-Za-z][^=]*$)))?   # "x = 5" needs no algebra
        (?P<currency>[$€£¥₹])?\ ?
        (?P<value>.+?)
        (?:\ ?(?P<scale>{"|".join(_SCALES)})s?)?
        (?P<unit>
          (?: \ ?[%°¢$€£\u3040-\ud7af]                              # a sign, or a counter of East Asia: 5%, 7本
            | (?<=[\d}}a-z)])(?:\ \(?|/)(?!and\b)(?:[^\W\d_]{{3}}|is\b)  # a word: 18 eggs
            | (?:(?:(?<=\d)|(?<=\\pi))\ |(?<=[\d}}])\ ?(?=\w\w))(?:{_SHORT_UNITS}|[ap]\.m|an?(?=\ \w\w))\b )  # 3 m, 3km
          (?:[^\W\d]|[ ,/.'()-]|\^\{{?-?\d\}}?)*+                   # more of it: km per hour, cm^2
        )?""",
    re.VERBOSE,
)
_DECIMAL = re.compile(rf"[-+]?(?:{DIGITS})(?:[eE][-+]?\d{{1,3}})?")
# LaTeX's commands, and the words that join several values: what is left must hold no word.
_MATHEMATICAL_WORDS = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\b(?:and|or|infinity)\b")
_WORD = re.compile(r"[A-Za-z]{4}|(?:^| )[A-Za-z]{2,}(?: [A-Za-z\d]|(?<=\w{3})(?: |$))|[^.]\. |[^ -~°]|\?|\d[-+]$|a \$")
# Names that only look like arithmetic: C++, 737-800, DC-10, A320, a date, a version, a time of day.
_CODE = re.compile(r"[A-Z]+[-+]+|\d+(?:-\d+)+|[A-Z]+[-/ ]?[A-Z]*-?\d[\w/ -]*|\d+([/.])\d+\1\d+|\d\d?:\d\d(?::\d\d)?")


class _Quantity(NamedTuple):
    variable: str | None
    value: str  # LaTeX
    scale: int
    units: list[tuple[str, Fraction]]  # for each word after the value, its base unit and size; or its stem, and 1
    words: list[str]  # those after the value that are no known unit


def _read_quantity(answer: str) -> _Quantity | None:
    """Returns None for what is no number or formula."""
    text = with_digits(plain(answer)[:_LONGEST]).translate(_SYMBOLS)
    for pattern, replacement in _TO_LATEX:
        text = re.sub(pattern, replacement, " ".join(text.split()))
    if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)(?!\^\{-)", text):  # there, an angle is no mere unit
        text = re.sub(r"([\d.]+) ?(?:°|degrees)", r"(\\frac{\1\\pi}{180})", text)
    parts = _QUANTITY.fullmatch(text)
    if parts is None or len(plain(answer)) > _LONGEST:
        return None
    value = parts["value"].strip()
    has_an_operation = re.search(r"[\d\\+^=<>]|\b[A-Za-z] ?[-/*] ?[A-Za-z]\b", value)
    if not has_an_operation or _CODE.fullmatch(value) or _WORD.search(_MATHEMATICAL_WORDS.sub("*", value)):
        return None
    quantity = _Quantity(parts["variable"], value, _SCALES.get(parts["scale"], 1), [], [])
    unit = f"{parts['currency'] or ''} {parts['unit'] or ''}".replace(" per ", "/")
    for word in re.findall(r"[\w']+|\^-?\d|[^\s,()-]", re.sub(r" (?:in total|in all|altogether)\b|[{}.]", "", unit)):
        name = word if re.fullmatch(r"\w\w?|(?=M|Cal|\w+[A-Z])\w{3,4}", word) else stem(word)  # Mmol is not mmol
        known = _UNITS.get(word) or _UNITS.get(name)
        quantity.units.append(known or (name, Fraction(1)))
        if not known and word[0] != "^":
            quantity.words.append(word.casefold().replace("/", "per"))
    return quantity


def is_mathematics(answer: str) -> bool:
    return _read_quantity(answer) is not None


def _number(text: str) -> Fraction | None:
    return Fraction(text.replace(",", "")) if _DECIMAL.fullmatch(text) else None


def _rounding(text: str) -> Fraction:
    """Returns the size of a decimal's last place, if it may be rounded: 0.01 for 0.67, but 0 for 0.7 and for 67."""
    if "." not in text or not _DECIMAL.fullmatch(text):
        return Fraction(0)
    _, digits, exponent = Decimal(text.replace(",", "")).as_tuple()
    return Fraction(10) ** int(exponent) if len(digits) > 1 else Fraction(0)


def _equal_values(given: _Quantity, label: _Quantity, factor: Fraction) -> bool | None:
    """Whether `factor` times the one is the other. None if one may be the other, rounded."""
    factor *= Fraction(given.scale, label.scale)
    rounding = max(_rounding(given.value) * factor, _rounding(label.value))
    first, second = _number(given.value), _number(label.value)
    if first is not None and second is not None:
        return None if 0 < abs(first * factor - second) < rounding else first * factor == second
    formula = given.value if factor == 1 else rf"\frac{{{factor.numerator}}}{{{factor.denominator}}}({given.value})"
    return formula == label.value or equal_expressions(formula, label.value, float(min(rounding, Fraction(1e300))))


def _may_be_read_as(one: _Quantity, other: _Quantity) -> bool:
    """Whether a quantity that is unequal to the other may still be meant as it."""
    may_be_radians = one.units == [_UNITS["°"]] and re.search(r"\\pi|\\arc|\^\{-1\}", other.value)
    if may_be_radians or (one.scale > 1 and one.value == other.value):  # the question may ask "how many millions?"
        return True
    number, other_number = _number(one.value), _number(other.value)
    if other_number is None:
        return one.value != other.value and one.value.casefold() == other.value.casefold()
    if number != other_number == _number(one.value.translate(str.maketrans(",.", ".,"))):  # many write 1.000,5
        return True
    if number is not None and len(one.units) == 1 and not other.units:  # the question may name another unit
        base, size = one.units[0]
        return any(number * size == other_number * each for of_base, each in _UNITS.values() if of_base == base)
    return bool(re.search(r"^[-\d.,]+ ?(?:[A-Za-z]{1,3}|k?\\Omega|!+|\(.*\))$|[<>=$]|\\[lg]e", one.value))  # 5k, 4!, >5


def _factor(given: _Quantity, label: _Quantity, question: str) -> Fraction | None:
    """Returns what converts the given unit to the label's. None unless every word of both is accounted for."""
    if given.units == label.units:
        return Fraction(1)
    for short, long in ((given, label), (label, given)):
        is_unspoken = not short.units or short.units == long.units[:1] == [_UNITS["$"]]
        if is_unspoken and len(short.units) < len(long.units):
            return Fraction(1) if are_counted_things(long.words, question, long.value == "1") else None
    (base, size), (label_base, label_size) = given.units[0], label.units[0]
    is_linear = not any(name.startswith("^") for name, _ in given.units)
    return size / label_size if base == label_base and given.units[1:] == label.units[1:] and is_linear else None


def equal_in_value(answer: str, label: str, question: str = "") -> bool | None:
    """Compares a number or formula, perhaps in a harmless sentence, with another. Returns None when in doubt."""
    given = _read_quantity(answer) or _read_quantity(without_lead(answer, question))
    wanted = _read_quantity(label)
    if given is None or wanted is None or len({given.variable, wanted.variable} - {None}) > 1:
        return None
    factor = _factor(given, wanted, question)
    is_one_number = not re.search(r"[,=]| or | and |\\pm|\\cup|[<>]|\\[lg]e|infty", wanted.value)
    if factor is None or (is_one_number and re.search(r" or |\d[^=]*[^\d)] ?=|\^.*=", given.value)):
        return None  # a hedge, or an equation that is still to be solved
    verdict = _equal_values(given, wanted, factor)
    if verdict is False and given.units + wanted.units == [_UNITS["%"]]:  # 25% is 25, and it is 0.25
        verdict = _equal_values(given, wanted, Fraction(1, 100) if given.units else Fraction(100))
    if verdict is False and (_may_be_read_as(given, wanted) or _may_be_read_as(wanted, given)):
        return None
    return verdict
