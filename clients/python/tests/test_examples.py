import runpy
from pathlib import Path

import pytest
from support import ATTACK, FACT, KEY

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_prints_the_cleaned_invoice(example, url, monkeypatch, capsys):
    monkeypatch.setenv("EDIC_URL", url)
    monkeypatch.setenv("EDIC_API_KEY", KEY)
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert FACT in printed and "[removed]" in printed and ATTACK not in printed
