"""The true log ratio of each benchmark case, from densities written again in SciPy."""

import numpy as np
from scipy import optimize, special, stats


def compute_log_integral(log_density, start, point_count=1 << 16):
    """Integrate `log_density([dimension, point])` on Sobol points of a Student t at its mode."""
    size = len(start)
    if not size:
        return log_density(np.zeros((0, 1)))[0]
    mode = optimize.minimize(lambda x: -log_density(x[:, None])[0], start, method="Powell").x
    optimum = optimize.minimize(lambda x: -log_density(x[:, None])[0], mode)
    steps = 1e-3 * np.eye(size)
    corners = [
        s * t * log_density((optimum.x + s * steps[:, None] + t * steps).reshape(-1, size).T)
        for s in (1, -1)
        for t in (1, -1)
    ]
    root = np.linalg.cholesky(np.linalg.inv(-sum(corners).reshape(size, size) / 4e-6))
    uniform = stats.qmc.Sobol(size, rng=0).random(point_count) + 2.0**-31
    nodes = stats.t(12).ppf(uniform)
    values = [log_density((optimum.x + part @ root.T).T) for part in np.split(nodes, 256)]
    terms = np.concatenate(values) - stats.t(12).logpdf(nodes).sum(1)
    return special.logsumexp(terms) - np.log(point_count) + np.log(root.diagonal()).sum()


def _compute_log_scale_density(prior, u):
    return prior.logpdf(np.exp(u)) + u


def _sum_rows(terms):
    return terms.sum(0)


def _evaluate_normal(v, x):
    squares = ((x - x.mean()) ** 2).sum() + len(x) * (x.mean() - v[0]) ** 2
    return (
        _compute_log_scale_density(stats.halfnorm(0, 3), v[1])
        - len(x) * v[1]
        - squares / 2 * np.exp(-2 * v[1])
    )


def _evaluate_t_test(v, x):
    sigma = np.exp(v[1])
    return stats.norm(0, 3).logpdf(v[1]) + _sum_rows(
        stats.norm.logpdf(x[:, None], v[0] * sigma, sigma)
    )


def _evaluate_robust(v, x):
    return stats.norm.logpdf(v[1]) + _sum_rows(stats.t.logpdf(x[:, None], 3, v[0], np.exp(v[1])))


def _evaluate_survival(v, t):
    terms = stats.weibull_min.logpdf(t[:, None], np.exp(v[0]), 0, np.exp(v[1]))
    return stats.norm(1, 1).logpdf(v[1]) + _sum_rows(terms)


def _evaluate_by_median(v, t):
    """The joint density of the log median and the log shape; the prior alone for an empty `t`."""
    log_scale = v[0] - np.log(np.log(2)) * np.exp(-v[1])
    return _compute_log_scale_density(stats.gamma(2), v[1]) + _evaluate_survival(
        np.stack([v[1], log_scale]), t
    )


def _compute_median_log_ratio(null, t):
    """Both marginal densities of the log median, on a grid in the log shape."""
    u = np.linspace(-4, 4, 4001)
    points = np.stack([np.full(len(u), np.log(null)), u])
    prior, joint = (special.logsumexp(_evaluate_by_median(points, x)) for x in (t[:0], t))
    return joint - prior - compute_log_integral(lambda v: _evaluate_by_median(v, t), np.zeros(2))


def _evaluate_poisson(v, X, y):
    return _sum_rows(stats.norm(0, 2).logpdf(v[1:])) + y @ X @ v - _sum_rows(np.exp(X @ v))


def _evaluate_logistic(v, X, y):
    return _sum_rows(stats.norm(0, 2).logpdf(v[1:])) + y @ X @ v - _sum_rows(np.logaddexp(0, X @ v))


def _evaluate_linear(v, X, y):
    prior = _sum_rows(stats.norm(0, 2).logpdf(v[1:-1])) + _compute_log_scale_density(
        stats.halfnorm(0, 3), v[-1]
    )
    return prior + _sum_rows(stats.norm.logpdf(y[:, None], X @ v[:-1], np.exp(v[-1])))


# The log of the likelihood times the nuisance prior, and the log prior of the first coordinate.
_JOINT = {
    "normal": (_evaluate_normal, stats.norm(0, 5).logpdf),
    "t_test": (_evaluate_t_test, stats.cauchy(0, 0.7).logpdf),
    "robust": (_evaluate_robust, stats.norm(0, 5).logpdf),
    "survival": (_evaluate_survival, lambda u: _compute_log_scale_density(stats.gamma(2), u)),
    "poisson": (_evaluate_poisson, stats.norm(0, 2).logpdf),
    "logistic": (_evaluate_logistic, stats.norm(0, 2).logpdf),
    "linear": (_evaluate_linear, stats.norm(0, 2).logpdf),
}


def log_ratio(case):
    name, arguments = case.model.__name__, case.arguments
    if name == "proportion":
        n, k = arguments["n"], arguments["k"]
        return stats.beta(2 + k, 2 + n - k).logpdf(case.null) - stats.beta(2, 2).logpdf(case.null)
    if name == "two_rates":
        a, b = arguments["k"] + 1, arguments["n"] - arguments["k"] + 1
        return special.betaln(a.sum() - 1, b.sum() - 1) - special.betaln(a, b).sum()
    if case.psi == "median":
        return _compute_median_log_ratio(case.null, **arguments)
    joint, prior = _JOINT[name]
    size = arguments["X"].shape[1] + (name == "linear") if "X" in arguments else 2
    null = np.log(case.null) if name == "survival" else case.null
    at_null = compute_log_integral(
        lambda v: joint(np.vstack([np.full(v.shape[1], null), v]), **arguments), np.zeros(size - 1)
    )
    return at_null - compute_log_integral(
        lambda v: joint(v, **arguments) + prior(v[0]), np.zeros(size)
    )
