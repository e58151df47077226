"""Line wrapping and indentation for both languages."""

import re
from collections.abc import Iterable

LINE_WIDTH = 100
_CONTINUATION = " " * 4
# A space after a separator, or before an operator of either language.
_BREAK_POINT = re.compile(r"(?<=,) | (?=(?:[?:|&^+-]|and|or|xor|when|else) )|(?<=[ <]=) ")


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else line for line in lines]


def join_sections(*sections: list[str]) -> list[str]:
    """Concatenate the non-empty sections, with a blank line between them."""
    return [line for section in sections if section for line in ("", *section)][1:]


def separate_items(items: list[str], separator: str) -> list[str]:
    return [item + separator for item in items[:-1]] + items[-1:]


def pack_items(items: list[str], width: int) -> list[str]:
    """Join `items` with spaces into lines of at most `width`."""
    lines = items[:1]
    for item in items[1:]:
        if len(lines[-1]) + len(item) < width:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines


def _find_break(line: str, start: int, end: int) -> int:
    """Return the last space of the lowest nesting depth in the range's latter part, or -1."""
    depth = lowest_depth = 0
    best = previous = -1
    for match in _BREAK_POINT.finditer(line, start + (end - start) // 3, end + len("when ")):
        if (position := match.start()) >= end:
            break
        if previous >= 0:
            text = line[previous:position]
            depth += text.count("(") + text.count("{") - text.count(")") - text.count("}")
        if depth <= lowest_depth:
            best, lowest_depth = position, depth
        previous = position
    return best if best >= 0 else line.rfind(" ", start, end)


def wrap_lines(lines: Iterable[str]) -> str:
    """Join `lines`, breaking long ones at spaces. A line with a string literal stays whole."""
    wrapped = []
    for line in lines:
        indent = " " * (len(line) - len(line.lstrip())) + _CONTINUATION
        start, prefix = 0, ""
        while len(prefix) + len(line) - start > LINE_WIDTH and ' "' not in line:
            end = _find_break(line, start + len(indent) + 1, start + LINE_WIDTH - len(prefix) + 1)
            if end < 0 and (end := line.find(" ", start + LINE_WIDTH - len(prefix))) < 0:
                break
            wrapped.append(prefix + line[start:end])
            start, prefix = end + 1, indent
        wrapped.append(prefix + line[start:])
    return "\n".join(wrapped) + "\n"
