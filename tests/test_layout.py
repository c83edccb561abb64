import ast
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT

ORDER = ["sparse_ops", "convert", "verify", "scripts"]
SOURCES = [path for folder in ORDER for path in (ROOT / folder).rglob("*.py")]


def imported_names(path):
    """Each as its parts, wherever in the file it is imported."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("samebits.").split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.removeprefix("samebits.").split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)


def file_of(parts):
    if parts[-1] == "_core":
        return None
    places = (ROOT.joinpath(*parts[:count]) for count in range(len(parts), 0, -1))
    return next(
        (x for place in places for x in (place.with_suffix(".py"), place / "__init__.py") if x in SOURCES), None
    )


@pytest.mark.parametrize("folder", ORDER[:-1])
def test_imports_run_one_way(folder):
    forbidden = set(ORDER[ORDER.index(folder) + 1 :])
    if folder == "sparse_ops":
        forbidden |= {"transformers", "safetensors", "onnx", "pathlib"}
    found = {name[0] for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)}
    assert "torch" in found
    assert not found & forbidden


def test_no_files_import_each_other():
    graph = {path: {file_of(name) for name in imported_names(path)} - {None, path} for path in SOURCES}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index(ROOT / "sparse_ops/dispatch.py") < order.index(ROOT / "scripts/main.py")


def test_a_folder_can_be_taken_in_at_a_glance():
    files = [x for top in (*ORDER, "tests") for x in (ROOT / top).rglob("*") if x.suffix in (".py", ".cpp", ".h")]
    folders = [x.parent for x in files if x.name != "__init__.py"]
    assert [x for x in set(folders) if folders.count(x) > 14] == []
