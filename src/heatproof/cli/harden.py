from heatproof.cli.options import FailIf, Output, Subject, with_settings
from heatproof.settings.harden import ComparisonSettings, HardenSettings


@with_settings
def harden(
    subject: Subject, settings: HardenSettings, comparison: ComparisonSettings, output: Output, fail_if: FailIf = None
) -> None:
    """Fine-tune with a defense, then audit before and after. The same command resumes a killed run."""
    from heatproof.cli.terminal import conclude, progress_bar, with_command
    from heatproof.data.sources import has_splits
    from heatproof.hardening.compare import harden_and_audit
    from heatproof.models.saving import save
    from heatproof.report.tables import side_by_side
    from heatproof.results.audit import figure_ranges
    from heatproof.results.gate import parse_conditions
    from heatproof.runs.folder import staged, workdir, write_files

    gate, out = parse_conditions(fail_if or (), figure_ranges(comparison.audit_goals)), output.folder("harden")
    inputs = (*subject.files, comparison.test_data, settings.target, settings.unlabelled)
    options = settings.given() | comparison.given()
    with staged(out, "harden", output.overwrite, inputs) as folder, progress_bar() as progress:
        model, data = subject.load()
        test_data = options.pop("test_data", data if has_splits(data) else None)
        hardened = harden_and_audit(model, data, test_data, workdir=workdir(folder), progress=progress, **options)
        save(hardened.model, folder / "model.safetensors")
        write_files(with_command(hardened.record), folder)
    results = hardened.record.results
    print(f"Model: {out / 'model.safetensors'}")
    conclude(results, out, side_by_side({"Before": results.before, "After": results}), gate)
