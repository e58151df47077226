"""Rendering the files of `hwgen_rtl_templates`."""

from typing import Any

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("hwgen_rtl_templates", "."),
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    lstrip_blocks=True,
    trim_blocks=True,
)


def render_template(template: str, /, **values: Any) -> str:
    """Fill in `<template>.j2`. Nothing is escaped, so callers quote users' text."""
    return _ENVIRONMENT.get_template(f"{template}.j2").render(values)
