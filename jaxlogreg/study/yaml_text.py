"""YAML 1.2 as plain data, within limits that keep any text quick to read."""

import io
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from jaxlogreg.schema import KeyPath

MAX_DEPTH = 32
MAX_VALUES = 50_000  # with every alias written out
MAX_VALUE_LENGTH = 2_000
LINE_WIDTH = 100


class BadYaml(ValueError):
    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(problem)
        self.line: int | None = mark.line + 1 if mark else None


def parse_yaml(text: str) -> Any:
    """Mappings, lists, text, numbers, booleans and None; anything else raises `BadYaml`."""
    try:
        _hold_to_limits(_yaml().parse(text))
        return _yaml().load(text)
    except DuplicateKeyError as error:
        raise BadYaml("this key is given twice; keep one", error.problem_mark) from None
    except MarkedYAMLError as error:
        begun = error.context_mark
        context = f" ({error.context} from line {begun.line + 1})" if begun else ""
        raise BadYaml(f"not valid YAML: {error.problem}{context}", error.problem_mark) from None
    except BadYaml:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        # ruamel lets Python's own errors through, for `0x_`, a list as a key or `%YAML 1.9`.
        raise BadYaml(f"not valid YAML: {str(error).splitlines()[0]}") from None


def write_yaml(tree: Any) -> str:
    text = io.StringIO()
    _yaml().dump(tree, text)
    return text.getvalue()


def line_of(text: str, path: KeyPath) -> int:
    """The line of the key that `path` leads to, or of the nearest one above it that is written."""
    node, line = _yaml().compose(text), 0
    for key in path:
        places = _places(node)
        if str(key) not in places:
            break
        line, node = places[str(key)]
    return line + 1


def _places(node: Node) -> dict[str, tuple[int, Node]]:
    if isinstance(node, MappingNode):
        return {str(key.value): (key.start_mark.line, value) for key, value in node.value}
    if isinstance(node, SequenceNode):
        return {str(index): (item.start_mark.line, item) for index, item in enumerate(node.value)}
    return {}


def _hold_to_limits(stream: Iterable[Any]) -> None:
    """Measure the document as if its aliases were written out, without building it."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and the depth under each
    unclosed: list[tuple[str | None, int, int]] = []  # anchor, and `values` and `deepest` before
    values = deepest = 0
    names: set[str] = set()
    for event in stream:
        size = depth = 0
        if isinstance(event, events.AliasEvent):
            if event.anchor not in anchors:
                problem = f"*{event.anchor} names no anchor that has ended above it"
                raise BadYaml(problem, event.start_mark)
            size, depth = anchors[event.anchor]
        elif isinstance(event, events.NodeEvent):
            _refuse_odd_node(event, names)
            names.add(event.anchor)
            size = 1
            if isinstance(event, events.CollectionStartEvent):
                unclosed.append((event.anchor, values, deepest))
                deepest = 0
            else:
                anchors[event.anchor] = 1, 0
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, deepest_before = unclosed.pop()
            anchors[anchor] = values - values_before, deepest - len(unclosed)
            deepest = max(deepest, deepest_before)
        values, deepest = values + size, max(deepest, len(unclosed) + depth)
        if deepest > MAX_DEPTH:
            raise BadYaml(f"nested more than {MAX_DEPTH} deep", event.start_mark)
        if values > MAX_VALUES:
            raise BadYaml(f"more than {MAX_VALUES:,} values, counting aliases", event.start_mark)


def _refuse_odd_node(event: Any, taken: set[str]) -> None:
    if event.tag is not None:
        raise BadYaml("a config is data only, and takes no !tags", event.start_mark)
    if event.anchor is not None and event.anchor in taken:
        raise BadYaml(f"the anchor &{event.anchor} is set twice", event.start_mark)
    if len(getattr(event, "value", "")) > MAX_VALUE_LENGTH:
        raise BadYaml(f"a value is over {MAX_VALUE_LENGTH:,} characters long", event.start_mark)


class _Reader(SafeConstructor):
    """YAML 1.2 has no dates: 2026-01-01 is a label or a column's name, and so is `=`."""


for _kind in ("timestamp", "value"):
    _Reader.add_constructor(f"tag:yaml.org,2002:{_kind}", SafeConstructor.construct_yaml_str)


class _Writer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Representer = _Reader, _Writer
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = LINE_WIDTH
    return yaml
