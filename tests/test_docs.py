"""The manual names only commands, settings, files and headings that exist."""

import ast
import contextlib
import importlib
import re
import shlex

import pytest
from markdown_it import MarkdownIt

from lmscale import flags
from lmscale.errors import UserError
from lmscale.jobs.configuring.config_file import JOBS, job_module, load_config
from lmscale.jobs.configuring.fields import fields_of, split_list, typed
from tests.commands import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("experiments/*/README.md"))]
COMMAND = re.compile(r"^(?:\$ )?(?:python run\.py|lmscale) (--.*)", re.MULTILINE)
FILE_ENDINGS = ("py", "json", "jsonl", "csv", "tsv", "txt", "html", "model", "en", "de")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page, *kinds):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


def code(page):
    return [token.content.replace("\\\n", " ") for token in tokens(page, "fence", "code_inline")]


def commands(page):
    return [shlex.split(line, comments=True) for text in code(page) for line in COMMAND.findall(text)]


def anchors(page):
    found = tokens(page, "heading_open", "inline")
    titles = [found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def stages_of(job):
    return getattr(job_module(job), "JOBS", {})


def accepts(job, name, value):
    """In a chain, a setting may have its stage's name before it."""
    options = [(job_module(job).Settings, name)]
    options += [(own.settings, name.removeprefix(f"{stage}.")) for stage, own in stages_of(job).items()]
    for settings, own in options:
        with contextlib.suppress(UserError):
            for one in split_list(value) if own.startswith("sweep.") else [value]:
                typed(settings, {own.removeprefix("sweep."): one})
            return True
    return False


@pytest.fixture(scope="module")
def setting_names():
    stages = [(stage, own.settings) for job in JOBS for stage, own in stages_of(job).items()]
    return {name for job in JOBS for name in fields_of(job_module(job).Settings)} | {
        f"{stage}.{name}" for stage, settings in stages for name in fields_of(settings)
    }


@each(MANUAL)
def test_commands_parse_and_their_configs_take_their_settings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in code(page):  # A page may show a config of the reader's own, named in its first line.
        if own := re.match(r"# (\w+\.py)\n", text):
            (tmp_path / own[1]).write_text(text)
    for words in commands(page):
        given = flags.parse(words)
        job = load_config(given.main.config).job if given.main.config else "pretrain"
        assert not [item for item in given.overrides.items() if not accepts(job, *item)], shlex.join(words)


def test_the_commands_are_found():
    assert sum(len(commands(page)) for page in MANUAL) > 50


@each(MANUAL)
def test_named_settings_exist(page, setting_names):
    parts = {name.rsplit(".", depth)[0] for name in setting_names for depth in range(3)}
    sections = "|".join({name.split(".")[0] for name in setting_names if "." in name})
    named = set()
    for text in code(page):
        named.update(re.findall(r"--config\.([a-z][\w.]*)", text))
        named.update(re.findall(rf"^((?:{sections})\.[a-z][\w.]*)(?:=|\*|$)", text))
    named = {name.replace("sweep.", "").rstrip(".") for name in named}
    assert not {name for name in named - parts if name.split(".")[-1] not in FILE_ENDINGS}


@each(MANUAL)
def test_python_examples_compile_and_import_what_exists(page):
    examples = [ast.parse(token.content) for token in tokens(page, "fence") if token.info == "python"]
    for node in (node for example in examples for node in ast.walk(example)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lmscale"):
            if node.module == "lmscale.harness":  # It needs the harness extra.
                continue
            module = importlib.import_module(node.module)
            assert all(hasattr(module, alias.name) for alias in node.names), ast.unparse(node)


@each(MANUAL)
def test_named_source_files_exist(page):
    paths = [path for text in code(page) for path in re.findall(r"^[\w/]+/\w+\.py\b", text)]
    assert not [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "lmscale" / path).exists()
    ]


@each(PAGES)
def test_links_resolve(page):
    links = [token.attrs.get("href") or token.attrs["src"] for token in tokens(page, "link_open", "image")]
    for link in (link for link in links if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {token.attrs["href"].partition("#")[0] for token in tokens(ROOT / "README.md", "link_open")}
    assert not {f"docs/{page.name}" for page in MANUAL[1:]} - linked
