"""Imports point down the layers of docs/architecture.md, and never into private modules."""

import re
from pathlib import Path

import jaxreg

LAYERS = {
    "_core": 0,
    "penalties": 1,
    "noise": 1,
    "jacobian": 1,
    "losses": 1,
    "transforms": 2,
    "training": 3,
    "checks": 4,
    "linear": 4,
    "theory": 4,
    "nnx": 5,
}


def test_imports_point_down():
    root = Path(jaxreg.__file__).parent
    for path in root.glob("*/**/*.py"):
        room, source = path.relative_to(root).parts[0], path.read_text(encoding="utf-8")
        assert "._src" not in source
        for imported in re.findall(r"^from jaxreg\.(\w+)", source, re.M):
            assert imported == room or LAYERS[imported] < LAYERS[room], path
