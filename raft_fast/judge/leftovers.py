"""Says what may stand around an answer and leave it unchanged: a plain lead, a counted noun, an explanation.

Words count as harmless only if they are listed here or repeat the question. Any other makes the answer unreadable.
"""

import re

from raft_fast.judge.text import NUMBER_WORDS, plain


def stem(word: str) -> str:
    return re.sub(r"(?<=\w{3})(?:'s|ies|es|ed|s|e|(?<!the)y)$", "", word.casefold().strip(".,:;()*\"'"))


def _stems(text: str) -> frozenset[str]:
    return frozenset(map(stem, re.findall(r"\w[\w']*", text)))


# What joins a subject to the answer, and what may stand between that and the answer.
_VERBS = _stems(
    """is are was were be been has have had do does did will would should must seem appear look become equal mean
    show depict indicate suggest contain match fit correspond think believe conclude say find found choose pick select
    go goes went come came get got give gave make made take took need use used pay paid spend spent cost earn save buy
    bought sell sold eat ate ship receive collect read run ran walk drive drove travel work weigh measure remain leave
    produce yield total it's that's there's i'd i'll we'll"""
)
_LINKS = _stems(
    """a an the to in at on of for with that like us so therefore thus hence overall then finally total conclusion
    summary about approximately approx roughly around exactly just simply only clearly definitely probably most likely
    option choice letter equal indeed"""
)
_HARMLESS = (_VERBS | _LINKS) | _stems(
    """i we you he she it they there this these his her its their them my our your here now all altogether each every
    per left more answer correct right best final result number amount value price sum solution appropriate suitable
    accurate image picture photo shown present question rounded nearest profit old long tall wide away
    square cubic remaining place way thing reason"""
)
# Words that deny, bound or hedge. Not even the question or a noun's place makes them harmless.
DOUBT = re.compile(
    r"\b(?:not|no|none|nothing|nobody|never|neither|nor|cannot|without|either|or|but|maybe|perhaps|might|may|could|if"
    r"|unless|except|instead|also|than|least|at most|under|over|above|below|less|fewer|plus|minus|negative|half|twice"
    r"|hardly|unlikely|incorrect|wrong|mistake|opposite|distractor|absent|(?:elimin|exclu|reject)\w+|rule[sd]? out"
    r"|oder|ou|или)\b|n't\b|\?|[或不多半十百]|以[上下]|未満|이[상하]",
    re.IGNORECASE,
)
_PLURAL = re.compile(r"\w+[^\Wsu]s|people|children|\w*men|teeth|mice|sheep|fish|deer|geese|dice|[\u3040-\ud7af]+")
_CHANGES_A_NUMBER = re.compile(
    rf"(?:{'|'.join(NUMBER_WORDS)}|dozen|hundred|thousand|\w+illion|lakh|crore|fif|eigh|nin|twelf)(?:th)?s?|\w+tieths?"
    r"|squared|cubed|halves|thirds?|quarters|tops|short|off|loss\w*|debts?|m..imum|\w+wards|and|to|it|point|\W*\d.*|\W+"
)
THEREFORE = re.compile(r"(?i)\W*+(?:so|therefore|thus|hence|overall|in (?:conclusion|summary|total)|this means)\b[*,]*")
# Where an answer ends and its explanation begins: at a reason, or at the end of a sentence or a line.
_EXPLANATION = re.compile(
    r"(?:,| -|—)? \(?(?:because|since|as (?:it|they|this|the)|given that|due to|which)\b|[,\uff0c]?因为"
    r"|(?:[,;]| -| ?—) ?(?:as|so|where|it|they|this|that|there|he|she|we)\b"
    r"|(?<!\b[SfM][tr])(?<!\bsq)(?<!\bapprox)[.!][*\"]* |。|\n"
)


def split_explanation(answer: str) -> tuple[str, str]:
    """Returns the claim, without markup, and the explanation after it. What may alter the claim stays in it."""
    answer = answer.strip()
    opening = THEREFORE.match(answer)
    end = _EXPLANATION.search(answer, opening.end() if opening else 1)
    explanation = answer[end.end() :].strip() if end else ""
    goes_on = re.match(r"(?i)\W*(?:or|maybe|perhaps|unless|not)\b", explanation)
    is_denied = DOUBT.search(" ".join(re.findall(r", which (?:is|was|can be) (\w+ ?\w*)", answer)))
    if not end or goes_on or is_denied or not re.search(r"[^\W\d]{2}[ .!,]|[=。]", answer[end.start() :]):
        return plain(answer), ""
    return plain(answer[: end.start()]), explanation


def has_verb(text: str) -> bool:
    return any(stem(word) in _VERBS for word in text.split()[1:-1])


def without_lead(claim: str, question: str) -> str:
    """Returns the claim without harmless opening words: "So the film shows a fracture" gives "fracture"."""
    known = _HARMLESS | _stems(question)
    words = re.sub(r"^(?:Based on|Given|Judging)[^,]{1,80}, ", "", claim).split()
    stems = ["so", *map(stem, words)]  # so that the first word has a link before it
    start = 0
    for place, word in enumerate(words[:-1], start=1):
        follows_article = stems[place - 1] in ("a", "an", "the")
        is_subject = stems[place - 1] in _LINKS and (stems[place + 1] in _VERBS or word.endswith("'s"))
        if DOUBT.search(word) or not (stems[place] in known or is_subject):
            break
        is_verb = stems[place] in _VERBS and not follows_article and (place > 1 or "'" in word)
        if is_verb or word.endswith(":"):
            start = place
    while start < len(words) - 1 and stem(words[start]) in _LINKS:
        start += 1
    return claim if DOUBT.search(" ".join(words[:start])) else " ".join(words[start:])


def stands_alone(before: str, after: str, question: str) -> bool:
    """Whether the text before and after a name or a choice is harmless."""
    if without_lead(before.rstrip("(['\"") + " _", question) != "_" or DOUBT.search(after):
        return False
    words = [stem(word) for word in re.findall(r"[\w']+|[^\s.,:()\[\]\"*-]", after)]
    known = _stems(question)
    if words and words[0] in _VERBS:  # "... is the best answer"; any other word would be part of a longer name
        known |= _HARMLESS
    return known.issuperset(words)


def are_counted_things(words: list[str], question: str, is_one: bool) -> bool:
    """Whether the words after a number only say what it counts: "red apples", "eggs left each day"."""
    if DOUBT.search(" ".join(words)) or any(map(_CHANGES_A_NUMBER.fullmatch, words)):
        return False
    known = _HARMLESS | _stems(question)
    for place, word in enumerate(words):
        is_noun_phrase = any(map(_PLURAL.fullmatch, words[place : place + 3]))  # the noun, or an adjective
        is_singular = (is_one and place == 0) or words[place - 1 : place] in (["per"], ["each"], ["every"], ["of"])
        if not (stem(word) in known or is_noun_phrase or is_singular):
            return False
    return True
