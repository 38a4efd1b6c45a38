"""A policy's rules for other programs: as plain values, and as standard SQL."""

import re
import unicodedata
from typing import Any

import numpy as np

from grf_pipeline.inference.rules import Condition, Rule
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.cell_text import MISSING_WORDS, TRUTH_WORDS
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.dates import day_numbers

Described = dict[str, Any]
_BLANKS = [word for word in MISSING_WORDS if word != "\\n"]  # engines differ over a backslash


def _moment(days: float) -> str:
    return str(np.datetime64(round(days * 86_400_000_000), "us")).replace("T", " ")


def _describe(test: Condition, covariates: Covariates, column: int) -> Described:
    kind = covariates.kinds[column]
    described: Described = {"covariate": covariates.names[column], "kind": kind}
    if test.codes is not None:
        by_code = enumerate(covariates.labels[column], 1)
        unlike_blanks = [label for code, label in by_code if (code in test.codes) != test.blank]
        described["not_in" if test.blank else "in"] = sorted(unlike_blanks)
    elif test.low >= test.high:
        described["in"] = []
    else:
        ends = {"above": test.low, "at_most": test.high}
        show = _moment if kind == "date" else float
        described |= {key: show(end) for key, end in ends.items() if np.isfinite(end)}
    return described | {"blank": bool(test.blank)}


def describe_rules(rules: list[Rule], actions: list[str], covariates: Covariates) -> Described:
    return {
        "actions": actions,
        "rules": [
            {
                "action": actions[rule.action],
                "conditions": [_describe(t, covariates, j) for j, t in rule.conditions.items()],
            }
            for rule in rules
        ],
    }


def _condition(test: Described, labels: list[str]) -> Condition:
    if test["kind"] == "category":
        listed, blank = set(test["not_in" if test["blank"] else "in"]), test["blank"]
        codes = [code for code, label in enumerate(labels, 1) if (label in listed) != blank]
        return Condition(codes=frozenset(codes), blank=blank)
    read: Any = day_numbers if test["kind"] == "date" else float
    low = np.inf if "in" in test else read(test["above"]) if "above" in test else -np.inf
    high = read(test["at_most"]) if "at_most" in test else np.inf
    return Condition(float(low), float(high), blank=test["blank"])


def restore_rules(described: Described, covariates: Covariates) -> list[Rule]:
    """The inverse of `describe_rules`."""
    rules = []
    for rule in described["rules"]:
        tests = {covariates.position(test["covariate"]): test for test in rule["conditions"]}
        conditions = {j: _condition(test, covariates.labels[j]) for j, test in tests.items()}
        rules.append(Rule(conditions, described["actions"].index(rule["action"])))
    return rules


def _quoted(text: str, mark: str = "'") -> str:
    # Where a backslash escapes, as in MySQL, one before a quote would end the text early.
    if "\0" in text or re.search(rf"\\({mark}|$)", text):
        raise InputError(
            f"{text!r} cannot be written safely in SQL, for its NUL or its backslash. Rename it."
        )
    return mark + text.replace(mark, 2 * mark) + mark


def _among(value: str, texts: Any) -> str:
    return f"{value} IN ({', '.join(map(_quoted, texts))})"


def _number(value: float) -> str:
    """With an exponent, or DuckDB would read it as a decimal and round it twice."""
    return repr(value) + "e0" * ("e" not in repr(value))


def _level_test(test: Described, text: str, labels: list[str]) -> str:
    """A blank fares as an unseen level does, so it needs no mention."""
    levels = test["not_in" if test["blank"] else "in"]
    if not levels:
        return "1 = 1" if test["blank"] else "1 = 0"
    spellings = {unicodedata.normalize(form, own) for own in levels for form in ("NFC", "NFD")}
    spellings |= {f"{own}.0" for own in levels if re.fullmatch(r"-?\d+", own)}
    if set(labels) <= {"True", "False"}:
        spellings |= {form for own in levels for form in (own.lower(), str(int(own == "True")))}
    elif all(re.fullmatch(r"0|[1-9]\d*", own) for own in labels):  # 007 is then 7
        text, spellings = f"LTRIM(NULLIF({text}, ''), '0')", {own.lstrip("0") for own in spellings}
    listed = f"COALESCE({_among(text, sorted(spellings))}, FALSE)"
    return f"NOT {listed}" if test["blank"] else listed


def _range_test(test: Described, name: str, text: str) -> str:
    show: Any = _number
    truths = [word for word, number in TRUTH_WORDS.items() if number]
    value = (
        f"CASE WHEN {_among(f'LOWER({text})', TRUTH_WORDS)} "
        f"THEN CAST({_among(f'LOWER({text})', truths)} AS INTEGER) ELSE CAST({name} AS DOUBLE) END"
    )
    if test["kind"] == "date":  # ISO dates sort as text, which every engine can compare
        value, show = f"SUBSTR(REPLACE(REPLACE({text}, 'T', ' '), 'Z', ''), 1, 26)", _quoted
    signs = {"above": ">", "at_most": "<="}
    ends = [f"{value} {sign} {show(test[key])}" for key, sign in signs.items() if key in test]
    inside = "FALSE" if "in" in test else " AND ".join(ends) or "TRUE"
    is_blank = _among(f"LOWER(COALESCE({text}, ''))", _BLANKS)
    return f"CASE WHEN {is_blank} THEN {str(test['blank']).upper()}\n      ELSE {inside} END"


def _sql_test(test: Described, covariates: Covariates) -> str:
    name = _quoted(test["covariate"], '"')
    text = f"TRIM(CAST({name} AS VARCHAR))"
    if test["kind"] == "category":
        return _level_test(test, text, covariates.labels[covariates.position(test["covariate"])])
    return _range_test(test, name, text)


def rules_as_sql(described: Described, covariates: Covariates) -> str:
    """Every row meets exactly one rule, so the last needs no test."""
    *tested, last = described["rules"]
    lines = ["CASE"]
    for rule in tested or [last]:
        tests = [_sql_test(test, covariates) for test in rule["conditions"]] or ["1 = 1"]
        lines += ["  WHEN " + "\n    AND ".join(tests), f"    THEN {_quoted(rule['action'])}"]
    return "\n".join([*lines, f"  ELSE {_quoted(last['action'])}", "END"])
