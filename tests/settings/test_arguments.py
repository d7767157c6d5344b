import numpy as np
import pytest

import heatproof as hp


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("audit", {"save_images": True}, "save_images must be a string or a path"),
        ("audit", {"sweep": 0.01}, "sweep must be a list"),
        ("attack", {"tuned": "maybe"}, "tuned must be a valid boolean"),
        ("attack", {"seed": 1.5}, "seed must be a valid integer"),
        ("attack", {"target": 3}, "Unknown target '3'"),
        ("harden", {"lambdas": 36}, "lambdas must be a valid dict"),
        ("harden", {"mirror": "maybe"}, "mirror must be a valid boolean"),
        ("harden", {"epoch": 3}, "Did you mean 'epochs'"),
        ("explain", {"explainer": "gradient"}, "as `method`"),
        ("explain", {"method": "lime", "samples": 1}, "at least two"),
        ("explain", {"method": "rise", "cells": 2.5}, "cells must be a valid integer"),
        ("explain", {"method": "smoothgrad", "sigma": "a"}, "In sigma: Cannot read"),
    ],
)
def test_a_mistaken_keyword_is_named(model, images, call, options, message):
    with pytest.raises(hp.InputError, match=message):
        getattr(hp, call)(model, images, **options)


@pytest.mark.parametrize("mean", ["0.5", ["0.4", "0.5", "0.6"]])
def test_a_mean_of_text_is_named(model, mean):
    with pytest.raises(hp.InputError, match="mean must be a number"):
        hp.Classifier(model.module, mean)


@pytest.mark.slow
def test_numpy_values_pass_for_pythons(model, images):
    record = hp.audit(model, images, goals="po", steps=1, sweep=np.array([2 / 255]), tuned=np.False_, seed=np.int64(1))
    assert len(record.to_dict()["sweep"]) == 2
