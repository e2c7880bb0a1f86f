"""The import graph is layered, packages are small, and slow imports are deferred."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import rbjax

LAYERS = [
    "numerics",
    "report",
    "compiler",
    "model",
    "belief",
    "draws",
    "density",
    "marginals",
    "tabulation",
    "sampling",
    "differentiation",
    "inference",
    "grid",
    "decision",
    "regression",
    "studies",
]
ROOT = Path(rbjax.__file__).parent
MAX_MODULE_COUNT = 15
# `jax.core.Tracer` is documented, and identifies a traced array.
UNSTABLE_INTERFACE = re.compile(
    r"jax\.(extend|_src|interpreters|make_jaxpr|core\b(?!\.Tracer))|\.(jaxpr|eqns|aval)\b"
    r"|from jax import .*\b(core|extend|interpreters)\b"
)
# The modules outside `compiler` that have yet to move their uses into it.
UNSTABLE_INTERFACE_USERS = {
    "belief/query_checks.py",
    "differentiation/jumps.py",
    "inference/block_elimination.py",
    "numerics/autodiff.py",
    "numerics/backend.py",
}


def find_imported_packages(path):
    return set(re.findall(r"(?:from|import) rbjax(?:\.| import )(\w+)", path.read_text()))


def test_a_package_and_its_subpackages_import_only_from_earlier_layers():
    for index, layer in enumerate(LAYERS):
        for path in (ROOT / layer).rglob("*.py"):
            assert not find_imported_packages(path) & set(LAYERS[index + 1 :]), path


def test_top_level_modules_import_only_from_numerics():
    for path in ROOT.glob("*.py"):
        if path.stem not in ("__init__", "serialization", "sklearn"):
            assert find_imported_packages(path) & set(LAYERS) <= {"numerics"}, path


def test_no_package_exceeds_the_module_count():
    for path in ROOT.rglob("__init__.py"):
        assert len(set(path.parent.glob("*.py")) - {path}) <= MAX_MODULE_COUNT, path.parent


def test_only_the_compiler_uses_jaxprs_and_unstable_jax_interfaces():
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in ROOT.rglob("*.py")}
    users = {name for name, source in sources.items() if UNSTABLE_INTERFACE.search(source)}
    assert {name for name in users if not name.startswith("compiler")} <= UNSTABLE_INTERFACE_USERS


def test_the_surface_benchmark_calls_every_public_function():
    directory = Path(__file__).parents[1] / "benchmarks"
    text = "".join(path.read_text() for path in directory.glob("surface_*.py"))
    for module in rbjax, rbjax.regression, rbjax.studies:
        functions = [name for name in module.__all__ if inspect.isfunction(getattr(module, name))]
        assert not {name for name in functions if not re.search(rf"\.{name}\b", text)}


def test_importing_loads_nothing_slow():
    slow_modules = {"matplotlib", "optax", "pandas", "scipy.interpolate", "scipy.stats", "sklearn"}
    script = "import sys, rbjax; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not slow_modules & set(loaded)
