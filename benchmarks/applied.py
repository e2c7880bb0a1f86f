"""Applied models from process start, beside four chains of NUTS and `arviz.bayes_factor`.

The peer is given the better of two ways to run its chains. No closed form is known for these
models, so the table has our stated error, and the distance of the peer's answer from ours.

Usage: python benchmarks/applied.py [CASE ...]
"""

import json
import statistics
import subprocess
import sys
import time

from analysis import peer

PEERS = "threads", "vectorized"


def measure(name, way):
    """Return the log ratio at the null value, and its stated error."""
    from applied_models import CASES

    case = CASES[name]
    if way in PEERS:
        return float(peer(case, way)[0](0)[0]), None
    import rbjax as rb

    assessment = rb.infer(*rb.from_numpyro(case.model, **case.arguments), case.psi).assess(
        case.null
    )
    return float(assessment.log_ratio), float(assessment.error)


def run_in_process(name, way):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, "--measure", name, way])
    return time.perf_counter() - start, *json.loads(output.splitlines()[-1])


def main(names):
    from applied_models import CASES

    print("| Model | NUTS, s | rbjax, s | Ratio | log RB | Our error | NUTS less ours |")
    print("|---|" + "--:|" * 6)
    ratios = []
    for name in names or CASES:
        seconds, log_ratio, error = run_in_process(name, "rbjax")
        peer_seconds, peer_log_ratio, _ = min(run_in_process(name, way) for way in PEERS)
        ratios.append(peer_seconds / seconds)
        print(
            f"| {name} | {peer_seconds:.1f} | {seconds:.1f} | {ratios[-1]:.1f} | {log_ratio:.2f} "
            f"| {error:.3f} | {peer_log_ratio - log_ratio:.2f} |",
            flush=True,
        )
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.1f} | | | |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
