"""A report's tables for other programs: CSV and pandas."""

import csv
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from inferd.analysis.trace.report import (
    CallerTime,
    ModuleTime,
    NodeTime,
    OperatorTime,
    Report,
    ShapeTime,
    StepTime,
    Timed,
)
from inferd.errors import FailedPrecondition, InvalidArgument
from inferd.names import printable

if TYPE_CHECKING:
    import pandas

By: TypeAlias = Literal["operator", "node", "module", "step", "caller", "shape"]

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?"
)
_READ_AS_VALUE = re.compile(rf"[^\w/]|\d|(true|false)$|({_MONTH})[-/. ]*\d+$", re.IGNORECASE)


def to_csv(report: Report, by: By) -> str:
    columns, rows = _table(report, by)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def to_dataframe(report: Report, by: By) -> "pandas.DataFrame":
    columns, rows = _table(report, by)
    try:
        import pandas
    except ImportError:
        raise FailedPrecondition(
            "to_dataframe() needs pandas, which is not installed; run `pip install pandas`, "
            "or read the rows of report()"
        ) from None
    return pandas.DataFrame(rows, columns=columns)


def _table(report: Report, by: By) -> tuple[list[str], list[list[object]]]:
    tables: dict[str, tuple[type[Timed], Sequence[Timed]]] = {
        "operator": (OperatorTime, report.operators),
        "node": (NodeTime, report.nodes),
        "module": (ModuleTime, report.modules),
        "step": (StepTime, report.sessions.steps if report.sessions else []),
        "caller": (CallerTime, report.callers),
        "shape": (ShapeTime, report.shapes),
    }
    if by not in tables:
        raise InvalidArgument(f"a report has no table by {by!r}; use {', '.join(get_args(By))}")
    kind, rows = tables[by]
    columns = list(kind.__struct_fields__)
    return columns, [[getattr(row, column) for column in columns] for row in rows]


def _as_text(name: str) -> str:
    """Put an apostrophe before what a spreadsheet could take for a formula, number or date."""
    name = printable(name)
    return f"'{name}" if _READ_AS_VALUE.match(name) else name
