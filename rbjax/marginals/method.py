"""The static choices and capacities of a traced call."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from rbjax.numerics.rules import Rule


class Blocks(NamedTuple):
    """Groups of coordinates that are independent given the rest."""

    members: tuple[tuple[int, ...], ...]
    rule: int = 1  # the index of the coarsest permitted rule

    def __repr__(self) -> str:
        count, size = len(self.members), len(self.members[0])
        return f"{count * size} latents" + (f" in {count} blocks" if count > 1 < size else "")


@dataclasses.dataclass(frozen=True)
class Method:
    """The choices that are fixed under a transform. An eager `belief.method` holds those it needed.

    Attributes:
        prior: The rule for slices of the prior. None picks one by their dimension.
        posterior: The same for the posterior.
        modes: The most modes that a density may have.
        branches: The most monotone pieces of a ψ that is a function of one parameter.
        panels: The most pieces of the curves of a continuous ψ.
        values: The most values of a discrete parameter or quantity.
        by_volume: Whether a hypothesis is integrated over its set, not along its margin.
        rays: Whether slices are reached along rays from where ψ is least, as for a norm.
        blocks: The latent parameters that are integrated out first, by quadratures of their own.
        sampling: Whether the posterior is sampled by Hamiltonian Monte Carlo, in an eager call.
        plan_quadrature: Finds the method that replaces sampling under a transform.
    """

    prior: Rule | None = None
    posterior: Rule | None = None
    modes: int = 1
    branches: int = 3
    panels: int = 40
    values: int = 256
    by_volume: bool = False
    rays: bool = False
    blocks: Blocks | None = None
    sampling: bool = False
    plan_quadrature: Callable[[], "Method"] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def __str__(self) -> str:
        if self.sampling:
            return "Hamiltonian Monte Carlo under umbrella windows"
        rules = [rule for rule in (self.posterior, self.prior) if rule and rule.kind != "exact"]
        outer = f"slices by {rules[0]}" if rules else "exact densities" if self.prior else "slices"
        return f"{outer}, with {self.blocks} by nested quadrature" if self.blocks else outer
