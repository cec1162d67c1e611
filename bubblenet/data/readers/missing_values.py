"""Detect the missing-value markers of spreadsheets, pandas, R, SQL and anonymisers."""

import re
from collections.abc import Collection, Iterable

from bubblenet.data.manifest import normalize_value

LITERAL_VALUES_HINT = "If a marker such as NA is a real value, list it in data.literal_values."

_MARKER_PATTERN = (
    r"|#?n[/.]? ?a\.?|#n/a n/a|<na>|-?nan|nat|null|\(null\)|<null>|\\n|[?.]+|[-\u2013\u2014]+"
    r"|#(value!|ref!|div/0!|name\?|null!|num!|nv)|-?1\.#(ind|qnan)|not available|undefined"
)
_MISSING_LABEL = re.compile(_MARKER_PATTERN)
# These words are plausible class names, but not patient IDs.
_MISSING_ID = re.compile(
    rf"{_MARKER_PATTERN}|none|nil|unk|unknown|missing|not known|not applicable|n/d|tbd|-1|-9+"
    r"|anon|anonym[a-z]*|removed|redacted|de-?identified"
)


def find_missing_labels(labels: Iterable[str], literal_values: Collection[str] = ()) -> set[str]:
    """Return the labels that are missing-value markers and not in `literal_values`."""
    distinct_labels = set(labels)
    if "+" in distinct_labels:  # In that case "-" is the negative class, not a marker.
        distinct_labels.discard("-")
    return _find_matches(_MISSING_LABEL, distinct_labels, literal_values)


def find_missing_ids(ids: Iterable[str], literal_values: Collection[str] = ()) -> set[str]:
    """Return the IDs that are missing-value markers and not in `literal_values`."""
    return _find_matches(_MISSING_ID, set(ids), literal_values)


def _find_matches(
    marker: re.Pattern[str], texts: set[str], literal_values: Collection[str]
) -> set[str]:
    literal_keys = set(map(normalize_value, literal_values)) - {""}
    keys = {text: normalize_value(text) for text in texts}
    return {text for text, key in keys.items() if marker.fullmatch(key) and key not in literal_keys}
