"""The report as it is printed."""

import math

from rich.cells import cell_len
from rich.console import Console

from jaxlogreg.report import standings, verdicts, words
from jaxlogreg.report.text import plain_table, print_line
from jaxlogreg.study.ranking import featured, rank
from jaxlogreg.study.results import Results

_GUTTER = 2


def print_results(results: Results, console: Console) -> None:
    """Print the rankings, the objectives if there are several, and the best run."""
    contests = rank(results.runs)
    names = words.name_contests(contests)
    print_line(console, verdicts.count_runs(results.runs))
    for contest in featured(contests, results.best):
        if len(contests) == 1 or len(contest.trials) > 1:
            _print_table(standings.ranking_table(contest, names[contest]), console)
    if len(contests) > 1:
        _print_table(standings.objectives_table(contests, results.best), console)
    console.print()
    print_line(console, verdicts.best_model(results, contests))


def _print_table(table: standings.Table, console: Console) -> None:
    console.print()
    print_line(console, table.title, "bold")
    for headers in _blocks(table, console.width if console.is_terminal else math.inf):
        cells = [[row[header] for header in headers] for row in table.rows]
        block = plain_table(headers, cells)
        for column in block.columns:
            column.justify = "left" if column.header in standings.WORD_COLUMNS else "right"
        if table.marked is not None:
            block.rows[table.marked].style = "bold"
        if not console.is_terminal:  # A log or a pipe gets each row on one line.
            block.width = _width(table, headers)
        console.print(block, crop=False)
        console.print()
    print_line(console, table.caption, "dim")
    for caution in table.cautions:
        print_line(console, f"Warning: {caution}", "yellow")


def _blocks(table: standings.Table, width: float) -> list[list[str]]:
    """The columns, in as many blocks as fit `width` unbroken. Each block names its rows again."""
    names = table.headers[: 1 + (table.headers[0] == "#")]
    blocks = [list(names)]
    for header in table.headers[len(names) :]:
        if blocks[-1] != names and _width(table, [*blocks[-1], header]) > width:
            blocks.append(list(names))
        blocks[-1].append(header)
    return blocks


def _width(table: standings.Table, headers: list[str]) -> int:
    columns = ([header, *(row[header] for row in table.rows)] for header in headers)
    return sum(max(map(cell_len, column)) + _GUTTER for column in columns) - _GUTTER
