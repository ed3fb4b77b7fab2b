"""Every golden result line parses with the strict models."""

import pytest

import wire
from support import ROOT, from_lines


def test_golden_results_parse():
    lines = [line for path in (ROOT / "fixtures").rglob("*.result.jsonl") for line in from_lines(path.read_text())]
    results = [wire.TrialResult.model_validate(line) for line in lines if line["outcome"]["kind"] != "rejected"]
    assert {it.outcome.kind for it in results} == {"candidate", "candidate_failure", "infrastructure_failure"}
    with pytest.raises(ValueError, match="Extra inputs"):
        wire.TrialResult.model_validate(results[0].model_dump() | {"line": 1})
