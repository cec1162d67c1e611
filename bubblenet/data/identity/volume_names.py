"""Infer the patient from a volume or case name by removing the tokens that describe the scan."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from string import Template

Tokens = tuple[str, ...]

MIN_RECURRENCES = 3
# If more names than this differ only in a number, such as run1 to run9, they are patients.
MAX_SEQUENCES = 8

_NIFTI_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.I)
_BIDS_SUBJECT = re.compile(r"sub-[A-Za-z0-9]+(?=_)")
# The suffixes with which BraTS and nnU-Net name the sequences of one case.
_STANDARD_SEQUENCE = re.compile(
    r"((^|[-_.])(t[12](ce|gd|[cnwf])?|flair|dwi|adc|swi|pd)|(?<=\d)_000\d)?\.nii(\.gz)?$", re.I
)
# A BraTS case name is the patient, which is captured, followed by an examination number. `$id` is
# the patient ID of BraTS 2017 to 2019: any text in a complete case name, but exactly two fields at
# the start of a longer name, where the end of the ID would otherwise be ambiguous.
_BRATS_CASE_TEMPLATE = Template(r"(brats-[a-z]+-\d+)-\d{3}|(brats1[789]_$id)_\d")
_BRATS_CASE = re.compile(_BRATS_CASE_TEMPLATE.substitute(id=".+"), re.I)
_BRATS_CASE_PREFIX = _BRATS_CASE_TEMPLATE.substitute(id="[^_]+_[^_]+")
_PATIENT_PREFIX = re.compile(
    rf"(?:((?:patient|subject|subj|participant)[-_ ]?\d+)|{_BRATS_CASE_PREFIX})[-_. ]", re.I
)
_ATTACHED_SEQUENCE = re.compile(r"(?<=\d)(?=(?:t[12]|flair|dwi|adc)[a-z]*(?:$|[-_. ]))", re.I)
_ID_TOKEN = re.compile(r"\d+|(p|pt|pat|patient|sub|subj|subject|case|id|no)\d*|[a-z]*0\d+")
_SITE_TOKEN = re.compile(r"(site|cent(er|re)|hospital|batch)\w{0,2}")
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-.]([01]\d)[-.]([0-3]\d)(?!\d)")
_ACQUISITION = re.compile(
    r"(3d|ce|c)?t[12](w?i?|ce|gd|[cnf]|\+c|post|pre|star|\*|map|flair|km)|flair|dwi|dti|adc|swi|pdw?"
    r"|asl|dce|dsc|tof|stir|mprage|bold|b(0|[1-9]\d?[05]0)|ct|cta|cect|ncct|pet|suv|mri?|mra"
    r"|arterial|venous"
    r"|ax|axial|cor|coronal|sag|sagittal|left|right|cc|mlo|ap|pa|lateral|frontal|\d+x|\d+mm"
    r"|pre|post|(pre|post)op|baseline|followup|(visit|tp|timepoint|ses|session|run|echo|phase)\d*"
    r"|(fu|week|month|day|v)\d\d?",
    re.I,
)
_NUMBERED_EXAM = re.compile(r"(study|exam|series|scan)[-_ ]?\d\d?", re.I)
_SEPARATOR = re.compile(r"[-_. ]+")
_DIGIT = re.compile(r"\d")
_LONG_NUMBER = re.compile(r"\d{3}")
_REPEAT_NUMBER = re.compile(r"\d\d?|(19|20)\d{6}|(study|exam|series|scan|seq|t)\d\d?")
_SERIAL_NUMBER = re.compile(r"[a-z]*(?!(19|20)\d\d$)\d{3,}")


def is_nifti(path: Path) -> bool:
    return bool(_NIFTI_SUFFIX.search(path.name))


def is_acquisition_name(name: str) -> bool:
    """Return whether a directory is named after a sequence, a view or a visit."""
    tokens = _SEPARATOR.split(name)
    has_only_qualifiers = all(
        _ACQUISITION.fullmatch(token) or re.fullmatch(r"\d\d?", token) for token in tokens[1:]
    )
    return bool(
        (_ACQUISITION.fullmatch(tokens[0]) and has_only_qualifiers)
        or _NUMBERED_EXAM.fullmatch(name)
    )


def get_volume_name(path: Path, root: Path) -> str:
    """Return the default group name of a volume, used if no other ID source names the group."""
    if subject := _BIDS_SUBJECT.match(path.name):
        return subject[0]
    stem = path.parent / _STANDARD_SEQUENCE.sub("", path.name)
    return os.path.relpath(stem, root).replace(os.sep, "/")


def get_case_patient(name: str) -> str:
    """Strip the examination number from a BraTS case name. Return other names unchanged."""
    match = _BRATS_CASE.fullmatch(name)
    return (match[1] or match[2]) if match else name


def find_volume_patients(
    paths: Collection[Path], labels: Collection[str]
) -> dict[Path, tuple[str, str]]:
    """Return each NIfTI file's scope (the directory in which its key is unique) and patient key."""
    names = {path: _NIFTI_SUFFIX.sub("", path.name) for path in paths}
    names = {path: re.sub(r"(?<=\d)_000\d$", "", name) for path, name in names.items()}
    keys = find_patient_keys(names.values())
    scopes = {
        directory: "/".join(
            name for name in directory.parts if name in labels or not _is_sequence_directory(name)
        )
        for directory in {path.parent for path in paths}
    }
    scoped_keys = {path: (scopes[path.parent], keys[name]) for path, name in names.items()}
    distinct_keys = set(scoped_keys.values())
    # Numbers that restart in each directory collide for most files, but patient IDs rarely do.
    collision_count = len(distinct_keys) - len({key for _, key in distinct_keys})
    largest_count = max(Counter(scope for scope, _ in distinct_keys).values(), default=0)
    are_keys_global = 2 * collision_count < len(distinct_keys) - largest_count
    return {
        path: ("" if _is_global_key(names[path], key, are_keys_global) else scope, key)
        for path, (scope, key) in scoped_keys.items()
    }


def shorten_names(
    names: Mapping[Path, str], patients: Mapping[Path, tuple[str, str]]
) -> dict[Path, str]:
    """Name a patient's volumes by their common prefix, if that is the patient's key."""
    names_by_patient = defaultdict(set)
    for path in names.keys() & patients.keys():
        names_by_patient[patients[path]].add(names[path])
    shortened = {}
    for (_, key), volume_names in names_by_patient.items():
        common_prefix = os.path.commonprefix(list(volume_names))  # noqa: RUF071
        prefix = re.sub(r"[-_. ]+[^-_. /]*$", "", common_prefix)
        prefix_key = "-".join(_tokenize_name(prefix.rpartition("/")[2]))
        if len(volume_names) > 1 and key and prefix_key == key:
            shortened.update(dict.fromkeys(volume_names, prefix))
    return {path: shortened.get(name, name) for path, name in names.items()}


def _is_sequence_directory(name: str) -> bool:
    """Return False for names such as `scan07` or `session12`, which may number the patients."""
    return is_acquisition_name(name) and not re.search(r"\d\d$|^(study|exam|scan|run|v\d)", name)


def _is_global_key(name: str, key: str, are_keys_global: bool) -> bool:
    is_standard = _BIDS_SUBJECT.match(f"{name}_") or key.startswith("brats")
    return bool(is_standard or (are_keys_global and _LONG_NUMBER.search(key)))


def find_patient_keys(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a key that the patient's other sequences and visits share.

    Standard sequence names are removed at any position. Other suffixes are removed if they recur
    after several IDs, so each key depends on all of `names`.
    """
    keys = {}
    tokens: dict[str, Tokens] = {}
    for name in set(names):
        if subject := _BIDS_SUBJECT.match(f"{name}_"):
            keys[name] = subject[0].casefold()
        elif patient := _PATIENT_PREFIX.match(f"{name}_"):
            keys[name] = "-".join(_tokenize_name(patient[1] or patient[2] or patient[3]))
        else:
            tokens[name] = _tokenize_name(_ATTACHED_SEQUENCE.sub("_", _DATE.sub(r"\1\2\3", name)))
    prefixes = _strip_recurring_remainders(set(tokens.values()))
    segments = {name: _split_at_acquisition(prefixes[tokens[name]]) for name in tokens}
    tails: dict[Tokens, set[Tokens]] = defaultdict(set)
    for head, tail in segments.values():
        tails[head].add(tail)
    stems = {
        name: head + tail if _is_id_in_tail(head, tail, len(tails[head]), len(tails)) else head
        for name, (head, tail) in segments.items()
    }
    stripped = _strip_recurring_suffixes(set(stems.values()))
    name_counts = Counter(stripped[stem] for stem in stems.values())
    for name, stem in stems.items():
        key = "-".join(stripped[stem])
        is_too_general = name_counts[stripped[stem]] > MAX_SEQUENCES and not _DIGIT.search(key)
        keys[name] = "-".join(_tokenize_name(name)) if is_too_general else key
    return keys


def _tokenize_name(name: str) -> Tokens:
    return tuple(filter(None, _SEPARATOR.split(name.casefold())))


def _strip_recurring_remainders(names: set[Tokens]) -> dict[Tokens, Tokens]:
    """Truncate each name after its ID: a prefix that varies more than the remainder does."""

    def get_split_points(name: Tokens) -> Iterator[int]:
        for index in range(1, len(name)):
            is_after_sequence = _ACQUISITION.fullmatch(name[index - 1])
            is_in_site = any(map(_SITE_TOKEN.fullmatch, name[max(index - 2, 0) : index]))
            if not (is_after_sequence or is_in_site or _ID_TOKEN.fullmatch(name[index])):
                yield index

    split_points = {name: list(get_split_points(name)) for name in names}
    pairs = [(name[:index], name[index:]) for name in names for index in split_points[name]]
    remainder_counts = Counter(prefix for prefix, _ in pairs)
    prefix_counts = Counter(remainder for _, remainder in pairs)
    ids = {
        prefix
        for prefix, remainder in pairs
        if prefix_counts[remainder] >= max(remainder_counts[prefix], MIN_RECURRENCES)
        and (any(map(_DIGIT.search, prefix)) or not any(map(str.isdecimal, remainder)))
    }
    return {
        name: next((name[:index] for index in split_points[name] if name[:index] in ids), name)
        for name in names
    }


def _split_at_acquisition(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """Return the tokens before the first acquisition token, and the other tokens after it."""
    is_acquisition = [bool(_ACQUISITION.fullmatch(token)) for token in tokens]
    if tokens and re.fullmatch(r"[bv]\d+", tokens[0]):  # A patient ID, not a b-value or visit.
        is_acquisition[0] = False
    index = is_acquisition.index(True) if any(is_acquisition) else len(tokens)
    tail = tuple(
        tokens[position] for position in range(index, len(tokens)) if not is_acquisition[position]
    )
    return tokens[:index], tail


def _is_id_in_tail(head: Tokens, tail: Tokens, tail_count: int, head_count: int) -> bool:
    """Return whether the ID follows the sequence name, as in `site1_T1_0004`."""
    if not any(map(_DIGIT.search, head)):
        return True
    if any(map(_SERIAL_NUMBER.fullmatch, head)):
        return tail_count > max(head_count, MAX_SEQUENCES)
    return tail_count > head_count or any(map(_SERIAL_NUMBER.fullmatch, tail))


def _strip_recurring_suffixes(stems: set[Tokens]) -> dict[Tokens, Tokens]:
    prefixes: dict[str, set[Tokens]] = defaultdict(set)
    successors: dict[Tokens, set[str]] = defaultdict(set)
    for stem in stems:
        for index in range(1, len(stem)):
            prefixes[stem[index]].add(stem[:index])
            successors[stem[:index]].add(stem[index])

    def is_suffix(prefix: Tokens, token: str) -> bool:
        has_serial_number = any(map(_SERIAL_NUMBER.fullmatch, prefix))
        is_recurring = len(prefixes[token]) >= max(2, len(successors[prefix]))
        if token.isalpha():
            return is_recurring or (has_serial_number and len(prefixes[token]) > 1)
        is_repeat = has_serial_number and bool(_REPEAT_NUMBER.fullmatch(token))
        return is_repeat and len(successors[prefix]) ** 2 <= len(stems)

    stripped = {}
    for stem in stems:
        length = len(stem)
        while length > 1 and is_suffix(stem[: length - 1], stem[length - 1]):
            length -= 1
        stripped[stem] = stem[:length]
    return stripped
