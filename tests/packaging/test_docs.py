"""What the docs name exists, and their whole programs run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)(.*?)\)", FENCED.sub("", page.read_text("utf-8"))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_the_paths_and_make_targets_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?<![\w/.])(?:benchmarks|core|examples|plugins|tests|tools)/[\w./-]*\w", text)
    folders = (ROOT, page.parent, ROOT / "core/python/jax_tenon", ROOT / "plugins/template")
    assert not [path for path in paths if not any((folder / path).exists() for folder in folders)]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)(?=`|$| +[A-Z#])", text, re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize("name", ["troubleshooting", "mxfp4"])
def test_the_programs_run(name):
    blocks = FENCED.findall((ROOT / f"docs/{name}.md").read_text("utf-8"))
    programs = [code for language, code in blocks if language == "python"]
    assert programs
    subprocess.run([sys.executable, "-c", "\n".join(programs)], check=True)
