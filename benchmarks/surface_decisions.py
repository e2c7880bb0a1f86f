"""`surface.py`: queries of a belief, losses and their rules, and classification.

ψ is a rate whose prior and posterior are Gamma distributions, so the peer has closed forms.
"""

import jax.numpy as jnp
import numpy as np
from scipy import special
from surface_entries import Trial, register_entry
from surface_inference import WAITS
from surface_models import define_lifetimes

import rbjax as rb

SPAN = 0.0, 4.0
GAMMA_PARAMETERS = np.array([[3.0, 2.0], [3 + len(WAITS), 2 + WAITS.sum()]])  # shape and rate


def infer_rate():
    return rb.infer(*rb.from_numpyro(define_lifetimes, WAITS), "psi")


def compute_masses(edges):
    """Return [prior or posterior, cell], each from the tail that avoids cancellation."""
    shape, scaled = GAMMA_PARAMETERS[:, :1], GAMMA_PARAMETERS[:, 1:] * edges
    below, above = (
        np.diff(special.gammainc(shape, scaled)),
        -np.diff(special.gammaincc(shape, scaled)),
    )
    return np.where(scaled[:, 1:] < shape, below, above)


def build_grid(count):
    edges = np.linspace(*SPAN, count + 1)
    return (edges[1:] + edges[:-1]) / 2, *compute_masses(edges)


def select_members(scores, posterior):
    order = np.argsort(-scores)
    return order[: np.searchsorted(posterior[order].cumsum(), 0.95) + 1]


@register_entry("strengths and regions", "eager jit", "cells")
def build_queries(setting):
    belief, at = infer_rate(), np.linspace(0.6, 2.2, 100 * setting.cells)

    def run_rbjax(at):
        regions = belief.credible_region(0.95), belief.hpd_region(0.95), belief.support_region(2)
        return belief.strength(at), belief.hpd_tail(at), belief.ratio(at), regions

    def run_numpy(at, count=8000):
        points, prior, posterior = build_grid(count)
        results = []
        for scores in (posterior / prior, posterior):
            order, levels = np.argsort(scores), np.interp(at, points, scores)
            below = posterior[order].cumsum() - posterior[order] / 2
            results += [np.interp(levels, scores[order], below), points[order[below > 0.05]]]
        return results

    return Trial(at, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(at, 400_000)[0])


@register_entry("cells", "eager", "cells")
def build_cells(setting):
    belief, count = infer_rate(), 1000 * setting.cells

    def run_numpy(width):
        return np.log(build_grid(count)[2])

    def run_rbjax(width):
        return belief.cells(width, SPAN).log_posterior[:count]

    return Trial(SPAN[1] / count, run_rbjax, {"SciPy": run_numpy}, lambda: run_numpy(None))


@register_entry("bayes_rule and loss_region", "eager jit", "cells")
def build_decisions(setting):
    count = 1000 * setting.cells
    cells, (points, prior, posterior) = infer_rate().cells(SPAN[1] / count, SPAN), build_grid(count)

    def run_rbjax(eta):
        losses = rb.PriorLoss(eta), rb.ZeroOneLoss(), rb.QuadraticLoss(), rb.BallLoss(0.1)
        losses += (rb.WeightedLoss(lambda psi: psi),)
        rules = [rb.bayes_rule(cells, loss).action for loss in losses]
        return jnp.stack(rules) if setting.is_traced else np.array(rules), rb.loss_region(
            cells, losses[0]
        ).members

    def run_numpy(eta):
        sums, radius = np.r_[0, posterior.cumsum()], int(0.1 * count / SPAN[1] + 1e-6)
        index = np.arange(count)
        ball = sums[np.minimum(index + radius + 1, count)] - sums[np.maximum(index - radius, 0)]
        scores = posterior / np.maximum(prior, eta), posterior, ball, points * posterior
        rules = [points[score.argmax()] for score in scores]
        return np.insert(rules, 2, points @ posterior), select_members(scores[0], posterior)

    return Trial(1e-6, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(1e-6)[0])


@register_entry("posterior_risks of a custom and the intrinsic loss", "eager", "cells")
def build_posterior_risks(setting):
    count = 1000 * setting.cells
    cells, (points, _, posterior) = infer_rate().cells(SPAN[1] / count, (0, 8)), build_grid(count)
    actions = np.linspace(0.5, 2.5, 200)

    def compute_kl(xp, rate, other):
        return xp.log(rate / other) + other / rate - 1

    losses = (
        rb.CustomLoss(lambda psi, a: abs(psi - a)),
        rb.IntrinsicLoss(kl=lambda a, b: compute_kl(jnp, a, b)),
    )

    def run_numpy(actions):
        a = actions[:, None]
        return [
            cost @ posterior
            for cost in (
                abs(points - a),
                np.minimum(compute_kl(np, points, a), compute_kl(np, a, points)),
            )
        ]

    def run_rbjax(actions):
        return [rb.posterior_risks(cells, loss, actions) for loss in losses]

    return Trial(actions, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(actions)[0])


@register_entry("bayes_rules, loss_regions and ball_rules", "eager", "cells")
def build_limits(setting):
    belief, count = infer_rate(), 1024 * setting.cells
    multiples = 2 ** np.arange(8)[::-1]

    def run_rbjax(widths):
        rules, regions = (f(belief, widths, span=SPAN) for f in (rb.bayes_rules, rb.loss_regions))
        return (
            rules.actions,
            regions.differences,
            rb.ball_rules(belief, 8 * widths[3:], span=SPAN).actions,
        )

    def run_numpy(widths):
        _, *finest = build_grid(count)
        rules, regions, sums = [], [], np.r_[0, finest[1].cumsum()]
        for multiple, width in zip(multiples, widths, strict=True):
            prior, posterior = np.reshape(finest, (2, -1, multiple)).sum(-1)
            rules.append(((posterior / prior).argmax() + 0.5) * width)
            regions.append(select_members(posterior / prior, posterior))
        balls = [(sums[16 * m :] - sums[: -16 * m]).argmax() + 8 * m for m in multiples[3:]]
        return np.array(rules), regions, balls

    widths = SPAN[1] / count * multiples
    return Trial(widths, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(widths)[0])


@register_entry("prior_risk of a table", "eager jit grad", "rows cells")
def build_prior_risk(setting):
    rng = np.random.default_rng(9)
    prior = rng.dirichlet(np.ones(30 * setting.cells))
    table = rng.dirichlet(np.ones(1000 * setting.rows), len(prior))

    def run_rbjax(prior):
        return rb.prior_risk(
            rb.Experiment.from_table(prior, table), rb.ZeroOneLoss(), rb.PriorLoss()
        ).risk

    def run_numpy(prior):
        chosen = table.argmax(0)
        success_rates = np.bincount(chosen, table[chosen, np.arange(len(chosen))], len(prior))
        margins = prior[chosen] * (table.max(0) / (prior @ table) - 1)
        return prior @ (1 - success_rates), margins

    return Trial(prior, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(prior)[0])


@register_entry("classify and its loss", "eager jit grad", "rows")
def build_classification(setting):
    rng, priors = np.random.default_rng(10), np.array([0.6, 0.2, 0.1, 0.06, 0.04])
    logits = rng.normal(size=(100_000 * setting.rows, 5))
    labels, counts = rng.choice(5, len(logits), p=priors), np.array([50, 20, 9, 4, 1])

    def run_rbjax(logits):
        return (
            rb.prior_cross_entropy(logits, labels, priors),
            rb.class_log_ratios(logits, priors),
            rb.classify(*rb.unknown_prevalence(logits, counts, 10 * priors)),
        )

    def run_numpy(logits):
        logs = logits - logits.max(1, keepdims=True)
        logs -= np.log(np.exp(logs).sum(1, keepdims=True))
        loss = -logs[np.arange(len(logs)), labels] / (5 * priors[labels])
        return loss, logs - np.log(priors), (logits + np.log1p(counts / (10 * priors))).argmax(1)

    return Trial(logits, run_rbjax, {"NumPy": run_numpy}, lambda: run_numpy(logits)[0])


@register_entry("RelativeBeliefClassifier", "eager", "rows")
def build_classifier(setting):
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(11)
    y = rng.choice(3, 20_000 * setting.rows, p=[0.9, 0.08, 0.02])
    X = rng.normal(size=(len(y), 10)) + np.eye(10)[y]

    def run_scikit_learn(X):
        return (LogisticRegression().fit(X, y).predict_proba(X) / np.bincount(y)).argmax(1)

    def run_rbjax(X):
        return rb.sklearn.RelativeBeliefClassifier().fit(X, y).predict(X)

    return Trial(X, run_rbjax, {"scikit-learn": run_scikit_learn}, lambda: run_scikit_learn(X))
