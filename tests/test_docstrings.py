"""All that docs/api.md lists is documented in full, and its examples run."""

import dataclasses
import doctest
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from grf_pipeline import CausalForest
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.inference import Effects
from grf_pipeline.inference.results import Table
from grf_pipeline.moments import MOMENTS, make_moment
from grf_pipeline.runtime import docstrings

ROOT = Path(__file__).parents[1]
DIRECTIVE = re.compile(r"^\.\. auto\w+:: (\S+)\n((?:   :.*\n)*)", re.MULTILINE)
BORROWED = "the example in `CausalForest`"  # said by a method whose example suits that class only
FROM_SCIKIT_LEARN = {
    "get_metadata_routing",
    "get_params",
    "score",
    "set_fit_request",
    "set_params",
    "set_score_request",
}


def public_names(owner):
    return {name for name in dir(owner) if not name.startswith("_")} - FROM_SCIKIT_LEARN


def read_api_page():
    """Each class and function on the page by name, with the methods that are shown for it."""
    for path, options in DIRECTIVE.findall((ROOT / "docs/api.md").read_text()):
        listed, hidden = pkgutil.resolve_name(path), set(re.findall(r"\w+", options))
        targets = {path.rpartition(".")[2]: getattr(listed, "fn", listed)}  # a flow's function
        if inspect.ismodule(listed):
            targets = {name: getattr(listed, name) for name in public_names(listed) - hidden}
        for name, target in sorted(targets.items()):
            if inspect.ismodule(listed) and not getattr(target, "__module__", "").startswith(path):
                continue
            names = public_names(target) - hidden if ":no-members:" not in options else set()
            names -= public_names(Exception)
            if dataclasses.is_dataclass(target):
                names -= {field.name for field in dataclasses.fields(target)}
            members = (getattr(target, member) for member in sorted(names))
            yield name, (target, [member for member in members if inspect.isroutine(member)])


API = dict(read_api_page())
CLASSES = [target for target, _ in API.values() if inspect.isclass(target)]
ESTIMATORS = [kind for kind in CLASSES if issubclass(kind, Estimator)]
FUNCTIONS = {
    function.__qualname__: function
    for target, methods in API.values()
    for function in (methods if inspect.isclass(target) else [target])
}
# The flows' examples publish whole runs and studies, which tests/flows covers.
RUNNABLE = [name for name, (target, _) in API.items() if "grf_flows" not in target.__module__]


def sections(target):
    parts = re.split(r"^(\w+)\n-{3,}\n", inspect.cleandoc(target.__doc__), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def entries(target, section):
    """Each name in a section, with its type and description."""
    pairs = re.findall(r"^(\S.*?) : (.+\n(?: {4}.+\n)+)", sections(target).get(section, ""), re.M)
    return [(name.strip("`"), text) for names, text in pairs for name in names.split(", ")]


def check_parameters(target):
    parameters = dict(inspect.signature(target).parameters)
    parameters.pop("self", None)
    documented = entries(target, "Parameters")
    assert sorted(name for name, _ in documented) == sorted(parameters)
    for name, text in documented:
        default = parameters[name].default
        if default is inspect.Parameter.empty:
            assert not re.search("optional|default", text.splitlines()[0]), name
        elif default is None:
            assert "optional" in text or "no\n    default" in text, name
        elif "Leave these off" in text:
            assert not default, name
        else:
            shown = re.escape(repr(default).replace("'", '"'))
            assert re.search(rf"default (is\s+)?{shown}(?!\d)|{shown} gives.*default", text, re.S)


def run_example(target, names, failures):
    """Run a docstring's example among these names, and return those that it leaves."""
    text = target.__doc__
    example = doctest.DocTestParser().get_doctest(text, names, target.__qualname__, None, 0)
    assert example.examples and "doctest:" not in text
    doctest.DocTestRunner(verbose=False).run(example, out=failures.append, clear_globs=False)
    pyplot.close("all")
    return example.globs


def test_the_page_is_read():
    assert {"CausalForest", "CustomMoment", "Effects", "load", "overlap", "study"} <= API.keys()
    assert {"Estimator.fit", "Effects.from_fitted", "Policy.predict"} <= FUNCTIONS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_its_parameters_and_result(name):
    function = FUNCTIONS[name]
    check_parameters(function)
    assert "Examples" in sections(function)
    assert "Returns" in sections(function) or inspect.signature(function).return_annotation is None


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_a_class_documents_its_parameters(kind):
    assert "Examples" in sections(kind)
    if issubclass(kind, Table | Effects):  # users are given these, and call no constructor
        fields = {field.name for field in dataclasses.fields(kind)}
        assert fields <= dict(entries(kind, "Attributes")).keys() <= fields | public_names(kind)
    elif not issubclass(kind, Exception):
        check_parameters(kind)


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    (target, methods), failures = API[name], []
    names = run_example(target, {"__name__": "example"}, failures)
    for method in methods:
        if target is CausalForest or BORROWED not in method.__doc__:
            run_example(method, names, failures)
    assert not failures, "".join(failures)
    if target in ESTIMATORS:
        attributes = {member for member in public_names(target) if member.endswith("_")}
        fitted = {member for member in attributes if hasattr(names["model"], member)}
        assert fitted <= dict(entries(target, "Attributes")).keys() <= attributes


def test_the_estimators_have_only_the_members_that_the_manual_names():
    page = (ROOT / "docs/python.md").read_text()
    estimators, _, rest = page.partition("\n## Parameters\n")
    cells = re.findall(r"^\| `.*? \|.*?\|(.*?)\|", estimators, re.MULTILINE)  # own parameters
    cells += re.findall(r"^\| (`.*?) \|", rest, re.MULTILINE)
    named = {name for cell in cells for name in re.findall(r"`(\w+)", cell)}
    members = set().union(*map(public_names, ESTIMATORS))
    assert members == named


def test_every_shared_passage_is_used_and_every_name_is_filled():
    sources = [path.read_text() for path in (ROOT / "pipeline").rglob("*.py")]
    used = {name for text in sources for name in re.findall(r"(?m)^ +(\{[\w, ]+\})$", text)}
    assert used >= set(re.findall(r"(?m)^\{.+\}$", docstrings.__doc__))
    for target in (*CLASSES, *FUNCTIONS.values()):
        assert not re.search(r"(?m)^ *\{[\w, ]+\}$", target.__doc__), target


def test_every_moment_is_named():
    text = dict(entries(make_moment, "Parameters"))["moment"]
    assert re.findall(r'"(\w+)"', text) == list(MOMENTS)


def test_the_passages_are_not_needed_without_docstrings():
    """As under `python -OO`. Only this module is run, as its imports would all be compiled anew."""
    code = (
        f"import runpy; module = runpy.run_path({docstrings.__file__!r})\n"
        "class Model(module['Documented']):\n"
        "    def predict(self): '{X}'\n"
        "raise SystemExit(Model.predict.__doc__)"
    )
    subprocess.run([sys.executable, "-OO", "-c", code], check=True)
