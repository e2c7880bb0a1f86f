"""The fast forms of special functions give SciPy's values, at their limits too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special as jax_special
from scipy import special

from rbjax.compiler.rewrites.fast_math import evaluate_fast
from rbjax.compiler.staging import trace_program

pytestmark = pytest.mark.usefixtures("float64")

SIZES = 10.0 ** np.r_[-300, -30, -8:8:0.37, 19, 30, 150]
LINE = np.r_[-SIZES, 0, SIZES, np.linspace(-45, 45, 61)]
COUNTS = np.resize([0.0, 1, 7], len(LINE))
FRACTIONS = np.resize(np.r_[0, 1, 1e-200, np.linspace(0.01, 0.99, 11)], len(LINE))

FORMS = {
    "gammaln": (lambda xp, sp, x: sp.gammaln(x), np.r_[SIZES, 1, 2, -0.5, -7.3, 0]),
    "log_ndtr": (lambda xp, sp, x: sp.log_ndtr(x), LINE),
    "ndtr": (lambda xp, sp, x: sp.ndtr(x), LINE),
    "xlogy": (lambda xp, sp, x: sp.xlogy(COUNTS, x), FRACTIONS),
    "xlog1py": (lambda xp, sp, x: sp.xlog1py(COUNTS, -x), FRACTIONS),
    "poisson": (lambda xp, sp, x: sp.xlogy(COUNTS, xp.exp(x)), LINE.clip(-700, 700)),
    "logaddexp": (lambda xp, sp, x: xp.logaddexp(x, COUNTS), np.r_[LINE[1:], -np.inf]),
    "power": (lambda xp, sp, x: (3 * FRACTIONS) ** x, LINE.clip(-1.5, 1.5)),
    "whole power": (lambda xp, sp, x: (COUNTS - 2) ** xp.floor(x), LINE.clip(0, 5)),
    "inside": (lambda xp, sp, x: xp.where(x >= 0, x, -np.inf).sum(), FRACTIONS),
    "outside": (lambda xp, sp, x: xp.where(x > 0, x, -np.inf).sum(), FRACTIONS),
}


@pytest.mark.parametrize("name", FORMS)
def test_values_agree_with_scipy(name):
    form, x = FORMS[name]
    code, constants, _ = trace_program(lambda x: form(jnp, jax_special, x), x)
    (actual,) = jax.jit(lambda x: evaluate_fast(code, *constants, x))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, form(np, special, x), rtol=1e-12, atol=2e-14)
