"""NumPyro's handlers, control flow and composite priors."""

import jax.numpy as jnp
import known
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from known import assert_logs
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, stats

import rbjax as rb

AT = np.array([-1.0, 0.3, 2.5])


def assert_normal(model, x, se=1.0, psi="mu", tolerance=1e-3):
    """Assert that the model is equivalent to mu ~ N(0, 1) with one estimate."""
    expected = stats.norm.logpdf(AT, *known.normal_update(x, se=se)) - stats.norm.logpdf(AT)
    assert_logs(rb.infer(*rb.from_numpyro(model), psi).log_ratio(AT), expected, tolerance)


def define_plain():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    sample("x", dist.Normal(mu, 1.0), obs=1.0)


def define_conditioned():
    sample("x", dist.Normal(sample("mu", dist.Normal(0.0, 1.0)), 1.0))


def define_with_param():
    mu = sample("mu", dist.Normal(0.0, numpyro.param("sd", 1.0, constraint=constraints.positive)))
    sample("x", dist.Normal(mu, 1.0), obs=1.0)


def define_with_ignored_site():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    sample("x", dist.Normal(mu, 1.0), obs=1.0)
    with handlers.mask(mask=False):
        sample("ignored", dist.Exponential(1 + mu**2), obs=-3.0)


def define_with_fixed_site():
    mu, sd = sample("mu", dist.Normal(0.0, 1.0)), sample("sd", dist.HalfCauchy(1.0))
    sample("x", dist.Normal(mu, sd), obs=1.0)


def define_with_branch():
    def branch(sd):
        return lambda _: sample("mu", dist.Normal(0.0, sd))

    sample("x", dist.Normal(cond(False, branch(5.0), branch(1.0), None), 1.0), obs=1.0)


EQUIVALENT_MODELS = {
    "condition": handlers.condition(define_conditioned, {"x": 1.0}),
    "substitute": handlers.substitute(define_with_fixed_site, {"sd": 1.0}),
    "param": define_with_param,
    "mask": define_with_ignored_site,
    "seed": handlers.seed(define_plain, 0),
    "reparam": handlers.reparam(define_plain, {"mu": LocScaleReparam(0)}),
    "cond": define_with_branch,
}


@pytest.mark.parametrize("variant", EQUIVALENT_MODELS)
def test_equivalent_forms_of_one_model(variant):
    assert_normal(EQUIVALENT_MODELS[variant], 1.0)


def test_observations_in_a_scan():
    def define_autoregression(y):
        rho = sample("rho", dist.Normal(0.0, 1.0))

        def step(last, current):
            return sample("y", dist.Normal(rho * last, 1.0), obs=current), None

        scan(step, y[0], y[1:])

    y = np.array([1.0, 2, 3, 1])
    belief = rb.infer(*rb.from_numpyro(define_autoregression, y), "rho")
    after = known.normal_update(11 / 14, se=14**-0.5)
    assert_logs(belief.log_ratio(AT), stats.norm.logpdf(AT, *after) - stats.norm.logpdf(AT))


@pytest.mark.filterwarnings("ignore:scan.reverse=True")
def test_latent_states_in_a_scan():
    def define_random_walk(reverse=False):
        def step(last, _):
            state = sample("state", dist.Normal(last, 1.0))
            sample("y", dist.Normal(state, 1.0))
            return state, None

        scan(step, 0.0, None, length=2, reverse=reverse)

    # Of the first state, the first reading has variance 1 and the second has 2.
    model = handlers.condition(define_random_walk, {"y": jnp.array([1.0, 4.0])})
    assert_normal(model, 2.0, 1.5**-0.5, "state[0]")
    with pytest.raises(rb.InputError, match="'state'.*reversed scan"):
        rb.from_numpyro(model, True)


def test_a_bounded_constant_density_weighs_its_bound():
    def model():
        upper_bound = sample("top", dist.Gamma(2.0, 1.0))
        mu = sample("mu", dist.ImproperUniform(constraints.interval(0.0, upper_bound), (), ()))
        sample("x", dist.Normal(mu, 1.0), obs=1.0)

    def compute_likelihood(upper_bound):
        return (stats.norm.cdf(upper_bound - 1) - stats.norm.cdf(-1)) / upper_bound

    at = np.array([0.2, 2, 6])
    expected = np.log(compute_likelihood(at) / stats.gamma(3).expect(compute_likelihood))
    assert_logs(rb.infer(*rb.from_numpyro(model), "top").log_ratio(at), expected)


HALVES = dist.Categorical(probs=np.array([0.5, 0.5]))
PRIORS = {
    "shifted": (
        lambda: dist.TransformedDistribution(
            dist.Exponential(1.0), transforms.AffineTransform(0.5, 2.0)
        ),
        stats.expon(0.5, 2).pdf,
    ),
    "truncated": (
        lambda: dist.TruncatedCauchy(1.0, 2.0, low=0.5),
        lambda v: stats.cauchy.pdf(v, 1, 2) * (v > 0.5) / stats.cauchy.sf(0.5, 1, 2),
    ),
    "mixture": (
        lambda: dist.MixtureGeneral(
            HALVES, [dist.Exponential(1.0), dist.Normal(3.0, 2.0)], support=constraints.real
        ),
        lambda v: (stats.expon.pdf(v) + stats.norm.pdf(v, 3, 2)) / 2,
    ),
}


@pytest.mark.parametrize("kind", PRIORS)
def test_composite_priors(kind):
    prior, density = PRIORS[kind]

    def model():
        sample("x", dist.Normal(sample("mu", prior()), 1.0), obs=1.0)

    evidence = integrate.quad(lambda v: density(v) * stats.norm.pdf(1, v), -9, 9, points=[0, 0.5])
    at = np.array([0.6, 2, 5])
    belief = rb.infer(*rb.from_numpyro(model), "mu")
    assert_logs(belief.log_ratio(at), stats.norm.logpdf(1, at) - np.log(evidence[0]))


def test_a_transformed_likelihood_keeps_its_bound():
    def model():
        start = transforms.AffineTransform(sample("mu", dist.Normal(0.0, 1.0)), 1.0)
        sample("x", dist.TransformedDistribution(dist.Exponential(1.0), start), obs=1.0)

    belief = rb.infer(*rb.from_numpyro(model), "mu")
    assert_logs(belief.log_ratio([0.0, 1.5]), [np.log(2) - 0.5, -np.inf])


def test_a_correlation():
    x = np.array([[1.0, 0.8], [-0.5, -1.0], [0.2, 0.4]])

    def model():
        matrix = sample("matrix", dist.LKJCholesky(2, 2.0))
        rho = deterministic("rho", matrix[1, 0])
        sample("x", dist.Normal(rho * x[:, 0], jnp.sqrt(1 - rho**2)), obs=x[:, 1])

    def compute_likelihood(rho):
        return stats.norm.pdf(x[:, 1], rho * x[:, 0], (1 - rho**2) ** 0.5).prod()

    at = [-0.9, 0.0, 0.7]
    expected = np.log(
        [compute_likelihood(v) for v in at] / stats.beta(2, 2, -1, 2).expect(compute_likelihood)
    )
    assert_logs(rb.infer(*rb.from_numpyro(model), "rho").log_ratio(at), expected)


def test_an_ordered_prior():
    def model():
        base = dist.Normal(0.0, 1.0).expand([2])
        cuts = sample("cuts", dist.TransformedDistribution(base, transforms.OrderedTransform()))
        sample("x", dist.Normal(cuts[0], 1.0), obs=2.0)

    assert_normal(model, 2.0, psi="cuts[0]")


def build_scan_model(body):
    def model():
        mu = sample("mu", dist.Normal(0.0, 1.0))
        scan(lambda last, _: (body(last), None), mu, None, length=2)
        sample("x", dist.Normal(mu, 1.0), obs=1.0)

    return model


def sample_subsampled(last):
    with plate("rows", 4, subsample_size=2):
        return sample("z", dist.Normal(last)).sum()


def sample_nested(last):
    return scan(lambda z, _: (sample("z", dist.Normal(z)), None), last, None, length=3)[0]


def build_with_prior(prior):
    return lambda: sample("x", dist.Normal(sample("mu", prior()).sum()), obs=1.0)


INVALID_MODELS = {
    "support of 'z' may change": build_scan_model(
        lambda last: sample("z", dist.Uniform(last, last + 1))
    ),
    "plate 'rows' is subsampled": build_scan_model(sample_subsampled),
    "'z' is sampled in nested scans": build_scan_model(sample_nested),
    "'mu' is flat": handlers.mask(define_plain, False),
    "'mu' is masked in part": build_with_prior(
        lambda: dist.Normal(np.zeros(2)).mask(np.arange(2) > 0)
    ),
    "'mu' has a Delta prior": build_with_prior(lambda: dist.Delta(1.0)),
    "'mu' has the support": build_with_prior(lambda: dist.ProjectedNormal(np.ones(2))),
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_errors_name_the_site(message):
    with pytest.raises(rb.InputError, match=message):
        rb.infer(*rb.from_numpyro(INVALID_MODELS[message]), "mu")
