"""Every container of draws gives the same belief, and invalid input raises a specific error."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import rbjax as rb

RNG = np.random.default_rng(0)
POSTERIOR_CHAINS, PRIOR_CHAINS = RNG.normal(0.5, 0.3, (4, 500)), RNG.normal(size=(1, 2000))
POSTERIOR, PRIOR = POSTERIOR_CHAINS.ravel(), PRIOR_CHAINS.ravel()
VALUES = [0.0, 0.5, 0.9]


def assert_beliefs_close(belief, other, atol=1e-9):
    np.testing.assert_allclose(belief.log_ratio(VALUES), other.log_ratio(VALUES), atol=atol)
    np.testing.assert_allclose(belief.error, other.error, atol=atol)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        pd.Series,
        lambda x: pd.Series(x, dtype="Float64"),
        lambda x: pd.DataFrame({"mu": x, "label": "a"}),
        lambda x: {"mu": x},
        lambda x: x[:, None],
        lambda x: x.astype(np.float32),
        jnp.asarray,
    ],
)
def test_containers_of_one_chain(convert):
    assert_beliefs_close(
        rb.from_draws(convert(POSTERIOR), convert(PRIOR)), rb.from_draws(POSTERIOR, PRIOR), 1e-4
    )


def test_frame_is_split_by_its_chain_column():
    weights = np.exp(-0.1 * POSTERIOR_CHAINS)
    frame = pd.DataFrame({
        ".chain": np.tile(np.arange(4), 500), "b[1]": POSTERIOR_CHAINS.T.ravel(),
        "w": weights.T.ravel()
    })  # fmt: skip
    belief = rb.from_draws(frame, PRIOR, "b[1]", weights=frame["w"])
    assert_beliefs_close(belief, rb.from_draws(POSTERIOR_CHAINS, PRIOR, weights=weights))
    assert belief.name == "b[1]"


def test_elements_and_functions_of_named_draws():
    posterior_draws, prior_draws = (
        {"b": np.stack([2 * x, x], 1), "c": x} for x in (POSTERIOR, PRIOR)
    )
    expected = rb.from_draws(POSTERIOR, PRIOR)
    for psi in ("c", "b[1]", lambda draw: draw["b"][0] - draw["c"]):
        assert_beliefs_close(rb.from_draws(posterior_draws, prior_draws, psi), expected)
        assert_beliefs_close(rb.from_draws(posterior_draws, PRIOR, psi), expected)
    assert_beliefs_close(rb.from_draws(2 * POSTERIOR, 2 * PRIOR, lambda x: x / 2), expected)


def test_integers_may_be_floats():
    posterior_draws, prior_draws = RNG.binomial(5, 0.7, 2000), RNG.binomial(5, 0.5, 2000)
    counted = np.mean(posterior_draws == 4) / np.mean(prior_draws == 4)
    for kind in (np.int8, float, np.float32):
        belief = rb.from_draws(posterior_draws.astype(kind), prior_draws.astype(kind))
        np.testing.assert_allclose(belief.ratio(4), counted)


def test_numpyro_mcmc():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 0.5), obs=0.5)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=3000, progress_bar=False)
    with pytest.raises(rb.InputError, match="no draws yet"):
        rb.from_draws(mcmc, dist.Normal())
    mcmc.run(jax.random.key(0))
    belief = rb.from_draws(mcmc, dist.Normal())
    expected = stats.norm.logpdf(VALUES, 0.4, 0.2**0.5) - stats.norm.logpdf(VALUES)
    np.testing.assert_allclose(belief.log_ratio(VALUES), expected, atol=0.1)
    assert belief.name == "mu"


def test_arviz_data():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arviz, xarray = pytest.importorskip("arviz"), pytest.importorskip("xarray")
    groups = {
        role: xarray.Dataset({
            "mu": (("draw", "chain"), x.T), "b": (("chain", "draw", "k"), np.stack([-x, x], -1))
        })
        for role, x in (("posterior", POSTERIOR_CHAINS), ("prior", PRIOR_CHAINS))
    }  # fmt: skip
    sources = [xarray.DataTree.from_dict(groups)]
    if arviz.__version__ < "1":
        sources.append(arviz.InferenceData(**groups))
    expected = rb.from_draws(POSTERIOR_CHAINS, PRIOR_CHAINS)
    for data in sources:
        assert_beliefs_close(rb.from_draws(data, psi="mu"), expected)
        assert_beliefs_close(rb.from_draws(data, data, "b[1]"), expected)
        assert_beliefs_close(rb.from_draws(data.posterior, data.prior, "mu"), expected)
        assert_beliefs_close(rb.from_draws(data.posterior["mu"], data.prior["mu"]), expected)
        assert_beliefs_close(
            rb.from_draws(data, stats.norm(), "mu"), rb.from_draws(POSTERIOR_CHAINS, stats.norm())
        )
        with pytest.raises(rb.InputError, match="must be one number"):
            rb.from_draws(data.posterior["b"], PRIOR)
    with pytest.raises(rb.InputError, match="no prior group"):
        rb.from_draws(xarray.DataTree.from_dict({"posterior": groups["posterior"]}), psi="mu")


@pytest.mark.parametrize(
    ("posterior", "prior", "options", "message"),
    [
        (POSTERIOR, None, {}, "needs the prior"),
        ([], PRIOR, {}, "no posterior draws"),
        (0.5, PRIOR, {}, "not one number"),
        (["a", "b"], PRIOR, {}, "only numbers"),
        (np.append(POSTERIOR, np.nan), PRIOR, {}, "posterior draws of ψ hold NaN"),
        (POSTERIOR, np.append(PRIOR, np.inf), {}, "prior draws of ψ hold NaN or infinite"),
        (POSTERIOR_CHAINS.T, PRIOR, {}, r"has shape \(4,\)"),
        ({"a": POSTERIOR, "b": POSTERIOR}, PRIOR, {}, "Select a quantity"),
        ({"a": POSTERIOR}, PRIOR, {"psi": "b"}, "no variable 'b'"),
        ({"a": POSTERIOR}, {"b": PRIOR}, {}, "prior has no variable 'a'"),
        ({"a": POSTERIOR}, PRIOR, {"psi": "a[0]"}, "out of range"),
        ({"a": POSTERIOR}, PRIOR, {"psi": lambda draw: draw["b"]}, "have no 'b'"),
        (POSTERIOR, stats.norm, {}, "needs its parameters"),
        (POSTERIOR, stats.norm(0, -1), {}, "out of their range"),
        (POSTERIOR, stats.norm([0, 1]), {}, "one number"),
        (POSTERIOR, stats.multivariate_normal([0, 0]), {}, "one number"),
        (POSTERIOR, dist.Normal(np.zeros(2)), {}, "one number"),
        (POSTERIOR, dist.Normal().mask(False), {}, "proper"),
        (POSTERIOR, stats.expon(), {}, "outside the support"),
        (POSTERIOR.clip(0), stats.poisson(3), {}, "not integers"),
        (POSTERIOR * (POSTERIOR > 0.3), PRIOR, {}, "equal -?0, so it has no density"),
        (POSTERIOR, PRIOR, {"bounds": (0, None)}, "outside the support"),
        (POSTERIOR, PRIOR, {"bounds": (9, -9)}, "in that order"),
        (POSTERIOR, stats.norm(), {"bounds": (-9, 9)}, "given as draws"),
        (POSTERIOR, PRIOR, {"weights": np.ones(3)}, "weights have shape"),
        (POSTERIOR, PRIOR, {"weights": POSTERIOR}, "not negative"),
        (POSTERIOR, PRIOR, {"weights": 0 * POSTERIOR}, "some must be positive"),
        (POSTERIOR, PRIOR, {"weights": POSTERIOR**2, "log_weights": POSTERIOR}, "not both"),
        ([1] * 50, [1] * 50, {}, "only one value"),
    ],
)
def test_invalid_input_raises(posterior, prior, options, message):
    with pytest.raises(rb.InputError, match=message):
        rb.from_draws(posterior, prior, **options)


@pytest.mark.parametrize("count", [1, 2, 10])
def test_too_few_draws_raise(count):
    with pytest.raises(rb.AccuracyError, match="effective sample size of only"):
        rb.from_draws(POSTERIOR[:count], PRIOR)


def test_tracing_raises():
    with pytest.raises(rb.InputError, match="cannot be traced"):
        jax.jit(lambda x: rb.from_draws(x, PRIOR).error)(POSTERIOR)
