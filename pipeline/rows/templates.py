"""`--template` and `--system`: sandboxed Jinja over a row's columns. A cell is a value, and is never compiled."""

from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.pipeline.cells import as_object, is_unset
from batchgen.pipeline.errors import RowError, UsageError
from batchgen.pipeline.model.chat import to_json

_BY_NAME = "columns"  # columns["Ticket text"] reaches a column whose name is no identifier


class RowTemplate:
    def __init__(self, option: str, source: str) -> None:
        self.option, self.source = option, source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=_Missing, finalize=_printable
        )
        environment.filters["tojson"] = lambda value, **options: to_json(value, default=_json_value, **options)
        environment.tests["none"] = lambda value: value is None or isinstance(value, _Missing)
        try:
            tree = environment.parse(source)
            variables = jinja2.meta.find_undeclared_variables(tree)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{option} is not valid Jinja, on its line {error.lineno}: {error.message}") from None
        self._template.globals = dict(self._template.globals)  # Jinja copies them for each row
        self._quoted = [
            item.arg.value
            for item in tree.find_all(nodes.Getitem)
            if item.node == nodes.Name(_BY_NAME, "load") and isinstance(item.arg, nodes.Const)
            if isinstance(item.arg.value, str)
        ]
        self.columns = sorted({*(variables - {_BY_NAME} if self._quoted else variables), *self._quoted})

    def __reduce__(self) -> tuple[Any, ...]:
        return RowTemplate, (self.option, self.source)

    def render(self, cells: Mapping[str, Any]) -> str:
        values = {name: _marked(cells[name], name) for name in self.columns}
        try:
            text = self._template.render(values | {_BY_NAME: values} if self._quoted else values)
            text.encode()  # an escape in the template can make half a surrogate pair
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(f"{self.option} fails on this row: {error}") from None
        return text


class _Missing(jinja2.StrictUndefined):
    """A null cell. It may be tested or given a default, but it never prints, alone or inside a list."""

    __slots__ = ()
    __repr__ = jinja2.StrictUndefined.__str__

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _marked(value: Any, name: str) -> Any:
    """A cell must print the same whatever its neighbours, which can make a table's 3 a float and add null keys."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if is_unset(value):
        return _Missing(hint=f"`{name}` is null; fill it, or give it a default, as in {{{{ x | default('') }}}}")
    if isinstance(value, bytes):  # some writers of Parquet do not mark text as such
        try:
            return value.decode()
        except UnicodeDecodeError:
            return _Missing(hint=f"`{name}` holds bytes that are not text in UTF-8")
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map, such as a run's `choice_probs`
        value = as_object(value)
    if isinstance(value, dict):
        return {key: _marked(item, f"{name}.{key}") for key, item in value.items() if not is_unset(item)}
    if isinstance(value, list | tuple):
        return type(value)(_marked(item, f"{name}[{index}]") for index, item in enumerate(value))
    return value


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("it would print None")
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise ValueError(f'it would print a function; write a field as x["name"], and a column as {_BY_NAME}["name"]')
    return value


def _json_value(value: Any) -> str | None:
    return None if isinstance(value, _Missing) else str(value)
