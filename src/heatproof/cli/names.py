def names() -> None:
    """List the goals, explainers, defenses and other names that options take."""
    from heatproof.attacks.goals import GOALS, OBJECTIVES, STRATEGIES
    from heatproof.attacks.targets import THRESHOLDS
    from heatproof.defenses.table import DEFENSES
    from heatproof.explainers.table import EXPLAINERS
    from heatproof.extraction.methods import METHODS
    from heatproof.studies.spec import preset_names

    print("Goals:", *(f"  {goal.name:16} {goal.description}" for goal in GOALS.values()), sep="\n")
    tables: dict[str, dict] = {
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
