"""The results of `heatproof harden`: the audit of the hardened model, with its training and the audit before."""

from heatproof.results.audit import AuditResults, Controls
from heatproof.results.record import Figures, Part, Verdict
from heatproof.results.train import TrainResults


class Before(Part):
    clean: Figures
    goals: dict[str, Figures]
    worst_case: Figures
    controls: Controls
    verdict: Verdict


class HardenResults(AuditResults):
    training: TrainResults
    before: Before
