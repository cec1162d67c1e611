"""Inference of the positive class, whose recall is the sensitivity, from two class names."""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise

NEGATIONS = {"no", "non", "not", "without", "wo", "sans", "sin", "sem", "kein", "keine"}
NEGATION_PREFIXES = ("non", "not", "no", "un")
HEALTHY_TOKENS = {
    "normal",
    "normals",
    "healthy",
    "health",
    "control",
    "controls",
    "ctrl",
    "ctl",
    "hc",
    "nc",
    "cn",
    "unremarkable",
    "clear",
    "clean",
    "intact",
    "nofinding",
    "nofindings",
    "norm",
    "normale",
    "sano",
    "sain",
    "gesund",
    "正常",
    "健康",
}
ABSENCE_TOKENS = {
    "negative",
    "negatives",
    "neg",
    "false",
    "absent",
    "none",
    "free",
    "nil",
    "background",
    "negativo",
    "negatif",
    "negativ",
    "nein",
    "阴性",
}
LOW_RISK_TOKENS = {"benign", "benigno", "benin", "benigne", "lgg", "low", "stable", "良性"}
FINDING_TOKENS = {
    "positive",
    "positives",
    "pos",
    "yes",
    "true",
    "present",
    "abnormal",
    "case",
    "cases",
    "malignant",
    "cancer",
    "tumor",
    "tumour",
    "lesion",
    "disease",
    "diseased",
    "sick",
    "infected",
    "affected",
    "cancerous",
    "fractured",
    "demented",
    "pathological",
}


class _NameRank(IntEnum):
    """How strongly a class name indicates a finding."""

    HEALTHY = 0
    ABSENT = 1
    LOW_RISK = 2
    UNKNOWN = 3
    FINDING = 4
    NOT_HEALTHY = 5


def infer_positive_class(classes: Sequence[str]) -> str | None:
    """Return the one of two classes whose name suggests a finding, or None if neither does."""
    if len(classes) != 2:
        return None
    first, second = map(_tokenize, classes)
    ranks = [_rank_name(first, second), _rank_name(second, first)]
    if ranks[0] == ranks[1]:
        return None
    return classes[ranks.index(max(ranks))]


def resolve_positive_class(classes: Sequence[str], configured: str | None = None) -> str | None:
    """Return the configured class, else the inferred class, else the second class.

    The result is None unless there are exactly two classes.
    """
    if len(classes) != 2:
        return None
    if configured is not None:
        return find_class(classes, configured)
    return infer_positive_class(classes) or classes[1]


def get_positive_index(classes: Sequence[str], configured: str | None = None) -> int | None:
    """Return the index of the class that `resolve_positive_class` selects, or None."""
    name = resolve_positive_class(classes, configured)
    return None if name is None else classes.index(name)


def find_class(classes: Sequence[str], name: str) -> str | None:
    """Return the class that is `name`, or the only one that differs from it in letter case."""
    if name in classes:
        return name
    matches = [candidate for candidate in classes if candidate.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


def _tokenize(name: str) -> list[str]:
    decomposed = unicodedata.normalize("NFKD", name)
    text = "".join(character for character in decomposed if not unicodedata.combining(character))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text.strip()).casefold()
    text = re.sub(r"(\+|\+ve|\(\+\))$", " positive", text)
    text = re.sub(r"([-\u2212]|-ve|\(-\))$", " negative", text)
    return re.findall(r"^-\d+|\d+(?:\.\d+)?|[^\W\d_]+", text.replace("w/o", "without"))


def _rank_name(tokens: list[str], other_tokens: list[str]) -> tuple[int, bool, bool]:
    """Return a sort key that is greater for the positive class. Numbers only break ties."""
    words = [token for token in tokens if token.isalpha()]
    other_words = [token for token in other_tokens if token.isalpha()]
    numbers = [float(token) for token in tokens if re.fullmatch(r"-?\d+(\.\d+)?", token)]
    rank = _rank_words(_split_negations(words, other_words))
    # "normal pressure hydrocephalus" must rank above "control".
    is_qualified = rank == _NameRank.HEALTHY and len(words) > 1
    return rank, is_qualified, not (numbers and numbers[-1] <= 0)


def _split_negations(words: list[str], other_words: list[str]) -> list[str]:
    """Separate the prefix of "notumor" or "uninfected", but not that of "nodule"."""
    stems = {*other_words, "".join(other_words), *HEALTHY_TOKENS, *FINDING_TOKENS} - {""}
    split_words = []
    for word in words:
        for prefix in NEGATION_PREFIXES:
            if word.startswith(prefix) and word.removeprefix(prefix) in stems:
                split_words += ["non", word.removeprefix(prefix)]
                break
        else:
            split_words.append(word)
    return split_words


def _rank_words(words: list[str]) -> _NameRank:
    negated = {word for previous, word in pairwise(words) if previous in NEGATIONS}
    if negated & (HEALTHY_TOKENS | LOW_RISK_TOKENS):
        return _NameRank.NOT_HEALTHY
    for rank, tokens in (
        (_NameRank.HEALTHY, HEALTHY_TOKENS),
        (_NameRank.ABSENT, ABSENCE_TOKENS | NEGATIONS),
        (_NameRank.LOW_RISK, LOW_RISK_TOKENS),
        (_NameRank.FINDING, FINDING_TOKENS),
    ):
        if not tokens.isdisjoint(words):
            return rank
    return _NameRank.UNKNOWN
