"""Every example in the manual runs. A page's blocks share a folder and a Python namespace."""

import re
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from jaxlogreg.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "experiments/README.md"]
BLOCK = re.compile(r"^```(\w+) *(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_block(language, name, text, namespace):
    if named := re.match(r"# file: (\S+)", text):
        name = named[1]
    if name:
        Path(name).write_text(text)
    elif language == "python":
        exec(text, namespace)
    elif language == "yaml":
        check_config(YAML(typ="safe").load(text))
    elif language == "sh":
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith("jaxlogreg "):
                expected = re.search(r"# exit code (\d)", line)
                code = main(shlex.split(line, comments=True)[1:])
                assert code == (int(expected[1]) if expected else 0), line


def check_config(fragment):
    from jaxlogreg.study.config import read_config

    read_config(fragment | {"data": {"source": "wine"} | fragment.get("data", {})}, (), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    for block in BLOCK.findall(text):
        run_block(*block, namespace)
    for link in re.findall(r'(?:\]\(|src=")([^)"#:]+)[)"#]', BLOCK.sub("", text)):
        assert (page.parent / link).exists(), link
