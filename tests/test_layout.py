import ast

import pytest
from helpers import ROOT

ORDER = ["sparse_ops", "convert", "verify", "scripts"]


def imported_packages(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("samebits.").split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            yield [*start, *(node.module or "").removeprefix("samebits.").split(".")][0]


@pytest.mark.parametrize("folder", ORDER[:-1])
def test_imports_run_one_way(folder):
    forbidden = set(ORDER[ORDER.index(folder) + 1 :])
    if folder == "sparse_ops":
        forbidden |= {"transformers", "safetensors", "onnx", "pathlib"}
    found = {name for path in (ROOT / folder).rglob("*.py") for name in imported_packages(path)}
    assert "torch" in found
    assert not found & forbidden
