"""What a table's short names and marks mean, for the terminal, summary.md and the page alike."""

from heatproof.attacks.goals import GOALS
from heatproof.report.tables import NOT_ATTACKED, Table

MEANINGS = {name: f"The attacker tries to {goal.description}." for name, goal in GOALS.items()} | {
    "Fooling rate": "How often the map was made to show the attacker's picture. Also called FR.",
    "For": "Forgeability: the MSE between the attacked map and the attacker's picture. Lower is worse.",
    "Vul": "Vulnerability: the MSE between the attacked map and the clean one. Higher is worse.",
    "Fid": "Fidelity: the MSE between the clean map and the reference model's. Lower is closer.",
    "Dev": "Deviation: the MSE between the attacked map and the reference model's clean one. Higher is worse.",
    "PCC": "Pearson's correlation of two maps, where 1 means alike.",
    "SSIM": "The structural similarity of two maps, where 1 means equal.",
    "Disguised": "How often the prediction was changed while the map stayed.",
    "Unstable maps": "Those that were redrawn or moved, or were blank to begin with.",
    "Spread": "How much the clean maps differ between images. 0 means one map for all.",
}
MARKS = {
    "≥": "A goal that bears on this figure was left out, so an attacker may raise it.",
    "≤": "A goal that bears on this figure was left out, so an attacker may lower it.",
    NOT_ATTACKED: "A goal that bears on this figure was left out, and the others found nothing.",
}


def legend(table: Table) -> dict[str, str]:
    """Only for the terms that this table uses."""
    names = [f" {name} " for name in (*table.header, *(name for name, _ in table.rows))]
    texts = [cell.text for _, cells in table.rows for cell in cells]
    terms = {term: meaning for term, meaning in MEANINGS.items() if any(f" {term} " in name for name in names)}
    return terms | {mark: meaning for mark, meaning in MARKS.items() if any(text.startswith(mark) for text in texts)}
