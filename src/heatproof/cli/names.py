def names() -> None:
    """List the goals, explainers, defenses and other names that options take."""
    from heatproof.attacks.goals import GOALS, OBJECTIVES, STRATEGIES
    from heatproof.attacks.targets import THRESHOLDS
    from heatproof.defenses.table import DEFENSES
    from heatproof.explainers.table import EXPLAINERS
    from heatproof.extraction.methods import METHODS
    from heatproof.metrics.figures import figures_of
    from heatproof.results.gate import VERDICT_GATES
    from heatproof.studies.spec import preset_names

    print("Goals:", *(f"  {goal.name:16} {goal.description}" for goal in GOALS.values()), sep="\n")
    for part, title in {"worst_case": "worst_case", "goals": "goals.GOAL", "clean": "clean"}.items():
        print(f"Figures under {title}: {', '.join(f.name for f in figures_of(part))}")
    tables: dict[str, dict] = {
        "Gates on the verdict": dict.fromkeys(VERDICT_GATES),
        "Targets": THRESHOLDS,
        "Strategies": STRATEGIES,
        "Objectives": OBJECTIVES,
        "Explainers": EXPLAINERS,
        "Defenses": DEFENSES,
        "Extraction methods": METHODS,
        "Study presets": dict.fromkeys(preset_names()),
    }
    for title, table in tables.items():
        print(f"{title}: {', '.join(table)}")
