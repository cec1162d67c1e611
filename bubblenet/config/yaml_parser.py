"""Parse YAML, with limits on its depth and on its size after aliases are expanded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from bubblenet.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODE_COUNT = 20_000


@dataclass
class _Subtree:
    """The size of a YAML node with its aliases expanded."""

    depth: int = 0
    node_count: int = 1
    character_count: int = 0
    is_open: bool = False


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Return the document in `text`. `origin` names the file or option in an error."""
    try:
        _check_events(YAML(typ="safe", pure=True).parse(text), origin)
        return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    # ruamel.yaml raises the built-in errors for a malformed tagged scalar, key or directive.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        reason = " ".join(re.sub(r'in "<\w+ string>",', "at", str(error)).split())
        raise InputError(f"{origin} is not valid YAML: {reason[:500]}") from None


def check_nesting_depth(value: Any, origin: str) -> None:
    """Apply the limits of `parse_yaml` to Python mappings and sequences."""
    stack = [(value, 1)]
    node_count = 1
    while stack:
        item, depth = stack.pop()
        if isinstance(item, Mapping | list | tuple):
            node_count += len(item)
            _check_limits(_Subtree(depth, node_count), origin)
            children = item.values() if isinstance(item, Mapping) else item
            stack.extend((child, depth + 1) for child in children)


def _check_events(stream: Iterable[events.Event], origin: str) -> None:
    """Measure the document from the parser's events, which neither recurse nor expand aliases."""
    anchors: dict[str, _Subtree] = {}
    stack = [_Subtree()]
    total = _Subtree(node_count=0)
    for event in stream:
        if isinstance(event, events.CollectionEndEvent):
            node = stack.pop()
            node.is_open = False
        elif isinstance(event, events.NodeEvent):
            node = _measure_node(event, anchors, origin)
            total.depth = len(stack) - 1 + node.depth
            total.node_count += node.node_count
            total.character_count += node.character_count
            _check_limits(total, origin)
            if node.is_open:
                stack.append(node)
                continue
        else:
            continue
        parent = stack[-1]
        parent.depth = max(parent.depth, node.depth + 1)
        parent.node_count += node.node_count
        parent.character_count += node.character_count


def _measure_node(event: events.NodeEvent, anchors: dict[str, _Subtree], origin: str) -> _Subtree:
    if isinstance(event, events.AliasEvent):
        node = anchors.get(event.anchor, _Subtree())  # The loader reports an undefined alias.
        if node.is_open:
            raise InputError(
                f"{origin} refers to itself: the alias *{event.anchor} is inside its own anchor. "
                f"Settings may be nested at most {MAX_DEPTH} levels deep."
            )
        return node
    if isinstance(event, events.ScalarEvent):
        node = _Subtree(character_count=len(event.value))
    else:
        node = _Subtree(depth=1, is_open=True)
    if event.anchor is not None:
        anchors[event.anchor] = node
    return node


def _check_limits(size: _Subtree, origin: str) -> None:
    if size.depth > MAX_DEPTH:
        raise InputError(f"{origin} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if size.node_count > MAX_NODE_COUNT or size.character_count > MAX_CONFIG_BYTES:
        raise InputError(
            f"{origin} exceeds the limit of {MAX_NODE_COUNT:,} values and 1 MiB of text, "
            "counting each alias as a copy of its anchor."
        )
