"""A run's verdict as Markdown, for a CI job's summary or a pull request."""

import re

from heatproof.report.legend import legend
from heatproof.report.tables import Table, comparison_table, curve_table, goal_table, price_table
from heatproof.results.audit import AuditResults
from heatproof.results.leak import LeakResults
from heatproof.results.record import Results


def markdown(results: Results) -> str:
    verdict = results.verdict
    answers = [f"- **{name.capitalize()}?** {_text(answer.sentence)}" for name, answer in verdict.answers.items()]
    failed = [f"- **Failed check, {check.name}.** {_text(check.message)}" for check in results.failed_checks]
    parts = [
        f"## {_text(verdict.headline)}",
        "\n".join(answers + failed),
        *map(_text, (verdict.happened, verdict.next)),
    ]
    if isinstance(results, AuditResults):
        table = (comparison_table if results.compared else goal_table)(results)
        parts += [_table(table), "\n".join(f"- **{term}**: {meaning}" for term, meaning in legend(table).items())]
    if isinstance(results, LeakResults):
        parts += [_table(curve_table(results))] if results.leak.queries else []
        parts += [_table(price_table(results))] if results.prices else []
    return "\n\n".join(filter(None, [*parts, _text(verdict.tried)])) + "\n"


def _table(table: Table) -> str:
    rows = [
        [name, *(f"{c.text} ({c.interval})" if c.interval else c.text for c in cells)] for name, cells in table.rows
    ]
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (table.header, *rows)]
    return "\n".join([lines[0], "|---" * len(table.header) + "|", *lines[1:]])


def _text(text: str) -> str:
    """A class or file name stays text, whatever is in it."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#]", r"\\\g<0>", " ".join(text.split()))
