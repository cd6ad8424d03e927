"""Tables as JSON, stored by column: all the workloads' names, then all their users. That is smaller, and quicker."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice, repeat
from typing import Any, TypedDict, get_args

from ...events.errors import DamagedLog
from .schema import Tables

_ROWS_AT_ONCE = 500  # Few enough to be turned into columns while the processor still has them cached.
_RECORDS = {table: get_args(rows)[0] for table, rows in Tables.__annotations__.items()}


class StoredTable(TypedDict):
    rows: int
    columns: dict[str, object]  # By field, a list with a value for each row, or else the one value that all rows have.


def to_columns(tables: Tables) -> dict[str, StoredTable]:
    return {name: _table(_RECORDS[name]._fields, iter(getattr(tables, name))) for name in Tables._fields}


def _table(fields: tuple[str, ...], records: Iterator[tuple[object, ...]]) -> StoredTable:
    columns: list[list[object]] = [[] for _ in fields]
    while some := list(islice(records, _ROWS_AT_ONCE)):
        for column, values in zip(columns, zip(*some, strict=True), strict=True):
            column += values
    return {"rows": len(columns[0]), "columns": dict(zip(fields, map(_shortened, columns), strict=True))}


def _shortened(column: list[object]) -> object:
    """Lists and dicts are never shortened, as the rows would then share one object."""
    is_scalar = column and isinstance(column[0], str | int | float | None)
    return column[0] if is_scalar and column[-1] == column[0] and column.count(column[0]) == len(column) else column


def from_columns(stored: dict[str, StoredTable], is_older: bool) -> Tables:
    """The records of stored tables. Only a snapshot of an older format may lack tables or fields that have defaults."""
    check_names("table ", stored, Tables._fields, Tables._field_defaults if is_older else ())
    return Tables(**{name: _records(name, table, is_older) for name, table in stored.items()})


def _records(name: str, table: StoredTable, is_older: bool) -> Iterator[Any]:
    record = _RECORDS[name]
    defaults = record._field_defaults if is_older else {}
    check_names(f"field {name}.", table["columns"], record._fields, defaults)
    columns = (
        table["columns"][field] if field in table["columns"] else [defaults[field]] * table["rows"]
        for field in record._fields
    )
    values = [column if isinstance(column, list) else repeat(column, table["rows"]) for column in columns]
    return map(tuple.__new__, repeat(record), zip(*values, strict=True))  # As `_make`, with no Python call for a row.


def check_names(kind: str, found: Collection[str], known: Collection[str], optional: Iterable[str] = ()) -> None:
    """Refuse a name that is unknown or missing, as either means that some state would be lost unnoticed."""
    if unknown := set(found).difference(known):
        raise DamagedLog(f"The snapshot has the unknown {kind}{min(unknown)}.")
    if missing := set(known).difference(found, optional):
        raise DamagedLog(f"The snapshot lacks the {kind}{min(missing)}.")
