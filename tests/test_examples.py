"""Every example in the docstrings, the README and the docs runs, and so does the quickstart."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest

import jaxreg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(jaxreg.__path__, "jaxreg.")]
    namespace = {"jaxreg": jaxreg, "jnp": jnp, "optax": optax}
    results = [doctest.testmod(importlib.import_module(name), globs=namespace) for name in names]
    assert sum(result.attempted for result in results) > 30
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_pages(page, capsys):
    exec(compile("\n".join(python_blocks(page)), page.name, "exec"), {"__name__": "__main__"})
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


def test_the_quickstart(tmp_path, capsys):
    runpy.run_path(str(ROOT / "notebooks/quickstart.py"))["main"](tmp_path / "figure.png")
    printed = capsys.readouterr().out
    assert "32 configurations" in printed
    assert float(re.search(r"accuracy: ([\d.]+)", printed)[1]) > 0.96
    assert re.search("Verdict: (holds|fails)", printed)
    assert (tmp_path / "figure.png").stat().st_size > 0
