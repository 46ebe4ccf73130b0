"""The manual's links lead somewhere, its commands parse, and the keys that it names exist."""

import re
import shlex

import pytest

from helpers import ROOT
from tenuto import cli
from tenuto.config.recipes import known_keys

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_keys(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for line in re.findall(
        r"^tenuto (.*)", "\n".join(re.findall(r"```sh\n(.*?)```", text.replace("\\\n", ""), re.S)), re.M
    ):
        rest = cli._parser().parse_known_args(shlex.split(line, comments=True))[1]
        assert not any(word.startswith("-") for word in rest)
    if page.name not in ("migrating.md", "CONTRIBUTING.md"):
        named = re.findall(r"`((?:audio|model|loss|optimizer|data|train|text|delivery)\.\w+)[`=]", text)
        assert set(named) - {"model.safetensors", "optimizer.py", "train.py"} <= set(known_keys())
