"""`surface.py`: from a model, or from draws, to a belief."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import surface_models as models
from scipy import optimize, special
from surface_entries import Trial, register_entry

import rbjax as rb

WAITS = np.random.default_rng(6).exponential(0.8, 25)


def build_nuts_peers(model, arguments, psi, null):
    """Return compiled NUTS and `arviz.bayes_factor`, with a new seed for each call."""
    import analysis
    from models import Case

    def build_peer(name):
        get_peer = functools.cache(lambda: analysis.peer(Case(model, arguments, psi, null), name))
        seeds = itertools.count()
        return lambda x: get_peer()(next(seeds))

    return {"NUTS, vmap": build_peer("vectorized"), "NUTS, threads": build_peer("threads")}


def run_queries(belief, null):
    regions = belief.plausible_region(), belief.credible_region(0.95)
    return belief.assess(null).log_ratio, belief.lrse, regions


def build_analysis(build_problem, setting):
    problem = build_problem(setting.rows, setting.parameters)
    if setting.interface == "Model":
        model_and_data = problem.build_density_model(), problem.x, "theta[0]"
    else:
        model_and_data = *problem.from_numpyro(problem.x), "psi"
    method = rb.infer(*model_and_data).method if setting.is_traced else None

    def run_rbjax(x):
        arguments = (*problem.from_numpyro(x), "psi") if setting.is_traced else model_and_data
        return run_queries(rb.infer(*arguments, method=method), problem.null)

    peers = build_nuts_peers(problem.model, {"x": problem.x, **problem.others}, "psi", problem.null)
    return Trial(problem.x, run_rbjax, peers, problem.compute_log_ratio)


for build_problem, interfaces, axes in [
    (models.build_gamma_waits, "NumPyro Model jit vmap grad", "rows"),
    (models.build_gumbel_floods, "NumPyro Model jit", "rows"),
    (models.build_probit, "NumPyro Model jit grad", "rows parameters"),
    (models.build_overdispersed_counts, "NumPyro Model", "rows"),
    (models.build_meta_analysis, "NumPyro", "parameters"),
]:
    register_entry(f"infer: {build_problem.__name__.removeprefix('build_')}", interfaces, axes)(
        functools.partial(build_analysis, build_problem)
    )


def build_large_analysis(build_problem, rows, setting):
    problem = build_problem(rows * setting.rows)
    model_and_data = problem.from_numpyro(problem.x)
    return Trial(problem.x, lambda x: run_queries(rb.infer(*model_and_data, "psi"), problem.null))


for build_problem, rows in [
    (models.build_gamma_waits, 1667),
    (models.build_gumbel_floods, 2000),
    (models.build_probit, 334),
]:
    register_entry(
        f"100,000 rows: {build_problem.__name__.removeprefix('build_')}", "NumPyro", "rows"
    )(functools.partial(build_large_analysis, build_problem, rows))


@register_entry("new data and a new lambda", "NumPyro")
def build_repeated_analysis(setting):
    problem, rng = models.build_gamma_waits(), np.random.default_rng(0)

    def run_rbjax(x):
        model_and_data = problem.from_numpyro(rng.permutation(x))
        return run_queries(rb.infer(*model_and_data, lambda theta: theta["psi"]), problem.null)

    return Trial(
        problem.x,
        run_rbjax,
        build_nuts_peers(problem.model, {"x": problem.x}, "psi", 0.0),
        problem.compute_log_ratio,
    )


@register_entry("lrse of a vector", "Model jit grad", "rows parameters")
def build_vector_lrse(setting):
    problem = models.build_probit(setting.rows, setting.parameters)
    model, signs = problem.build_density_model(), 2 * problem.others["y"] - 1

    def run_scipy(X, tolerance=1e-5):
        def compute_loss(v):
            z = signs * (X @ v)
            logs = special.log_ndtr(z)
            return -logs.sum(), -(signs * np.exp(-(z**2) / 2 - logs)) @ X / (2 * np.pi) ** 0.5

        return optimize.minimize(compute_loss, np.zeros(X.shape[1]), jac=True, tol=tolerance).x

    run_rbjax = lambda X: rb.lrse(model, X).value
    return Trial(
        problem.x, run_rbjax, {"SciPy's BFGS": run_scipy}, lambda: run_scipy(problem.x, 1e-10)
    )


@register_entry("predict", "NumPyro jit", "rows")
def build_prediction(setting):
    x, at = np.tile(WAITS, setting.rows), 1.5
    model, data = rb.from_numpyro(models.define_lifetimes, x)

    def define_predictive_model(x):
        rate = models.sample("psi", models.dist.Gamma(3.0, 2.0))
        models.sample("x", models.dist.Exponential(rate), obs=x)
        models.sample("next", models.dist.Exponential(rate))

    def run_rbjax(x):
        distribution = lambda theta: models.dist.Exponential(theta["psi"])
        return rb.predict(model, {"x": x}, distribution).log_ratio(at)

    def compute_lomax_log_density(shape, rate):
        return np.log(shape / rate) - (shape + 1) * np.log1p(at / rate)

    compute_reference = lambda: (
        compute_lomax_log_density(3 + len(x), 2 + x.sum()) - compute_lomax_log_density(3, 2)
    )
    return Trial(
        x,
        run_rbjax,
        build_nuts_peers(define_predictive_model, {"x": x}, "next", at),
        compute_reference,
    )


@register_entry("sensitivity", "NumPyro", "rows")
def build_sensitivity(setting):
    x, at = np.tile(WAITS, setting.rows), 1.2
    model_and_data = rb.from_numpyro(models.define_lifetimes, x)

    def compute_reference():
        shape, rate = 3 + len(x), 2 + x.sum()
        return np.log(at * rate) - special.digamma(shape) + x * (shape / rate - at)

    return Trial(
        x,
        lambda x: rb.sensitivity(*model_and_data, "psi", at).observations["x"]["log_ratio"],
        {},
        compute_reference,
    )


@register_entry("from_draws", "draws", "rows")
def build_from_draws(setting):
    rng, count, at = np.random.default_rng(7), 4000 * setting.rows, 0.9
    shape, rate = 3 + len(WAITS), 2 + WAITS.sum()
    draws = np.stack([rng.gamma(shape, 1 / rate, count), rng.gamma(3, 1 / 2, count)])

    @functools.cache
    def load_peer():
        import draws as draws_benchmark

        return draws_benchmark.run_peer, draws_benchmark.build_inference_data(*draws)

    def log_density(shape, rate):
        return shape * np.log(rate * at) - rate * at - special.gammaln(shape)

    return Trial(
        draws,
        lambda draws: rb.from_draws(*draws).log_ratio(at),
        {"ArviZ": lambda draws: load_peer()[0](load_peer()[1], at)},
        lambda: log_density(shape, rate) - log_density(3, 2),
    )


@register_entry("from_masses", "eager jit vmap grad", "cells")
def build_from_masses(setting):
    prior, posterior = np.random.default_rng(8).dirichlet(np.ones(1000 * setting.cells), 2)

    def run_rbjax(posterior):
        belief = rb.from_masses(prior, posterior)
        return belief.log_ratio(7), belief.strength(7), belief.lrse, belief.credible_region(0.95)

    def run_numpy(posterior):
        ratios = posterior / posterior.sum() / prior
        order = np.argsort(-ratios)
        region = np.sort(order[: np.searchsorted(posterior[order].cumsum(), 0.95) + 1])
        return np.log(ratios[7]), posterior[ratios <= ratios[7]].sum(), order[0], region

    return Trial(posterior, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(posterior)[0])


@register_entry("summary and plot")
def build_report(setting):
    from matplotlib.figure import Figure

    belief = rb.infer(*rb.from_numpyro(models.define_lifetimes, WAITS), "psi")

    def run_rbjax(at):
        belief.plot(Figure().subplots(), hypothesis=at)
        return jnp.zeros(()), str(belief), rb.summary(belief, at)

    return Trial(1.0, run_rbjax)


@register_entry("elicit")
def build_elicitation(setting):
    def run_rbjax(mass):
        return [
            distribution(0.2, 0.6, mass).mean
            for distribution in (rb.elicit.beta, rb.elicit.gamma, rb.elicit.normal)
        ]

    return Trial(0.99, run_rbjax)
