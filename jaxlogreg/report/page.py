"""The report as files: `figures/` and one self-contained `report.html`."""

import base64
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2

from jaxlogreg.report import standings, verdicts, words
from jaxlogreg.report.boundary import boundary_plots
from jaxlogreg.report.canvas import MOST_SERIES, Plot, paper_style, render
from jaxlogreg.report.convergence import convergence_plots
from jaxlogreg.report.sensitivity import sensitivity_plots
from jaxlogreg.report.text import printable
from jaxlogreg.report.validation import validation_plots
from jaxlogreg.study.files import write_atomically
from jaxlogreg.study.ranking import LEADING_ENTRIES, Contest, featured, rank
from jaxlogreg.study.results import Results


def write_report(results: Results, directory: Path) -> None:
    """Write every figure as PNG and SVG, and then the page that shows them."""
    contests, folder = rank(results.runs), Path(directory) / "figures"
    names, leading = words.name_contests(contests), featured(contests, results.best)
    with paper_style():
        rankings = [
            _ranking(contest, names[contest], folder, suffix=f"-{place}" * (place > 1))
            for place, contest in enumerate(leading, start=1)
        ]
        validation = _publish(validation_plots(contests, results.best), folder)
        boundary = _publish(boundary_plots(results.picture), folder)
    others = [c for c in contests if c not in leading and len(c.trials) > 1][:LEADING_ENTRIES]
    page = _template().render(
        results=results,
        summary=verdicts.count_runs(results.runs),
        best=verdicts.best_model(results, contests),
        rankings=rankings,
        other_rankings=[standings.ranking_table(contest, names[contest]) for contest in others],
        objectives=len(contests) > 1 and standings.objectives_table(contests, results.best),
        validation=validation,
        boundary=boundary,
        checks=[(check, standings.gradient_table(check)) for check in results.gradient_checks],
        runs=standings.runs_table(results.runs),
    )
    write_atomically(Path(directory) / "report.html", page.encode(errors="backslashreplace"))


def _ranking(contest: Contest, name: str, folder: Path, *, suffix: str) -> dict[str, Any]:
    crowded = len(contest.entries) > MOST_SERIES
    plots = chain(convergence_plots(contest), sensitivity_plots(contest))
    return {
        "table": standings.ranking_table(contest, name),
        "verdict": verdicts.winner(contest),
        "figures": _publish(plots, folder, suffix),
        "remark": f"The figures show the first {MOST_SERIES} optimizers." * crowded,
    }


def _publish(plots: Iterable[Plot], folder: Path, suffix: str = "") -> Sequence[dict[str, str]]:
    """Save each plot, and return what the page needs to embed it."""
    figures = []
    for name, figure, caption in plots:
        images = render(figure)
        for extension, image in images.items():
            write_atomically(folder / f"{name}{suffix}.{extension}", image)
        svg = base64.b64encode(images["svg"]).decode()
        figures.append({"name": f"{name}{suffix}", "svg": svg, "caption": caption})
    return figures


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "number": words.number}
    environment.globals |= {"target": standings.TARGET, "word_columns": standings.WORD_COLUMNS}
    return environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
