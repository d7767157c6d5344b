"""What a run leaves behind, in memory."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

FORMAT = 1


@dataclass
class Record:
    results: dict[str, Any]
    """The contents of results.json."""
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The contents of samples.csv."""
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    """The few images and maps that the report shows."""

    def to_dict(self) -> dict[str, Any]:
        return plain({"format": FORMAT} | self.results)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def __repr__(self) -> str:
        return f"<{self.results['kind']}: {self.results.get('verdict', {}).get('headline', 'see to_dict()')}>"


def plain(value: Any) -> Any:
    """The same value in JSON's types, with None for what is not finite."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
