"""Writes the format 1 checkpoints in this directory. Run it with rbjax 0.1.0."""

import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import rbjax as rb
from rbjax.studies import analyst

DIRECTORY = Path(__file__).parent / "format_1"


def compute_score(belief, mu):
    pair = jnp.stack([mu, jnp.where(belief.log_ratio(mu) < -0.3, jnp.nan, belief.log_ratio(mu))])
    return {"pair": pair, "covered": belief.ratio(mu) > 1}


def write_checkpoints():
    model = rb.Model(
        lambda mu: -(mu**2) / 2,
        lambda mu, y: -((y - mu) ** 2),
        0.0,
        sample_prior=jax.random.normal,
        simulate=lambda key, mu: mu + 0.5**0.5 * jax.random.normal(key),
    )
    analyst._BLOCKS = 40, 40  # several files, of which the first ends inside a cycle of groups
    options = {"keep": True, "save_every": 0, "checkpoint": DIRECTORY / "given"}
    given = rb.study(model, None, compute_score, given=[-1, 0, 1], replicates=20, **options)
    options = {"replicates": 50, "checkpoint": DIRECTORY / "scalar"}
    scalar = rb.study(model, None, lambda belief, mu: mu, **options)
    batch = rb.Batch(model, None, lambda belief: belief.log_ratio(0.0))
    scores = batch(np.linspace(-1, 1, 5), checkpoint=DIRECTORY / "batch")
    results = {"given": vars(given), "scalar": vars(scalar), "batch": vars(scores)}
    text = json.dumps(results, default=lambda array: array.tolist())
    (DIRECTORY / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_checkpoints()
