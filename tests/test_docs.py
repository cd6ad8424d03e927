"""The manual's examples work, and its links lead somewhere.

A page's `sh` and `python` blocks run in order, in a scratch folder, against a local cluster of their own. A block with
a `title="FILE"` is written to that file instead.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import PATIENCE_S, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
INTERPRETERS = {"sh": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}


def examples(page):
    return [block for block in BLOCK.findall(page.read_text()) if block[1] or block[0] in INTERPRETERS]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, cli):
    environment = cli.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    transcript = cli.folder / ".transcript"  # Not a pipe, which a process that an example leaves running would hold.
    for language, title, text in examples(page):
        if title:
            (cli.folder / title).parent.mkdir(parents=True, exist_ok=True)
            (cli.folder / title).write_text(text)
            continue
        with transcript.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            example = subprocess.Popen([*INTERPRETERS[language], text], cwd=cli.folder, env=environment, **streams)
        cli.started.append(example)
        assert example.wait(2 * PATIENCE_S) == 0, f"{text}\n{transcript.read_text()}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_name_files_that_exist(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_name_sections_that_exist(page):
    targets = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", BLOCK.sub("", page.read_text()))
    assert [(file, name) for file, name in targets if name not in anchors(page.parent / (file or page.name))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_in_the_repository_exist(page):
    folders = "benchmarks|cohortq|deploy|docs|events|examples|projections|services|tests|workers"
    # Each names a folder or a file, unlike an annotation such as `cohortq/grace`.
    paths = re.findall(rf"`((?=(?:{folders})/)[\w./-]*(?:/|\.\w+))`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
