import re
from pathlib import Path

import griffe
import pytest

from tools.__main__ import PAGES
from tools.api_reference import entry

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_current(name):
    assert (ROOT / name).read_text("utf-8") == PAGES[name](), "run `make docs`"


def test_a_class_is_shown_with_what_it_inherits_and_without_what_is_private():
    source = """
        class Base:
            size: int  # in tokens
            def __init__(self, a, *, b: int = 1):
                self.part = a
            @property
            def done(self) -> bool:
                "Says whether it ended."
            def fit(self, *rows, quiet=False) -> None:
                '''Trains.

                Args:
                    quiet: whether to
                        print nothing.
                '''
            def _update(self): ...
        class Child(Base):
            "A trainer."
    """
    with griffe.temporary_visited_package("package", {"__init__.py": source}) as package:
        text = "".join(entry(package["Child"], "Child"))
    for part in ("class Child(a, *, b: int = 1)", "A trainer.", "`size: int`: in tokens", "`done: bool`: Says whether"):
        assert part in text
    assert "def fit(*rows, quiet = False) -> None\n```\nTrains." in text
    assert "- `quiet`: whether to print nothing.\n" in text
    assert "_update" not in text and "part" not in text


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in MANUAL:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in (ROOT / "README.md").read_text()
    ] == []


def test_links_to_a_section_name_one_of_its_headings():
    missing = []
    for page in MANUAL:
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
            prose = re.sub(r"(?ms)^```.*?^```", "", (page.parent / (target or page.name)).read_text())
            headings = re.findall(r"(?m)^#+ (.*)", prose.lower())
            if section not in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]:
                missing.append(f"{page.name}: {target}#{section}")
    assert missing == []


def missing_names(text):
    """The repository's paths, `make` targets and modules to run that the text names, and that do not exist."""
    folders = r"maxqwen|kernels_pallas|tests|benchmarks|examples|configs|tools|docs|\.ci"
    paths = [path.rstrip(".") for path in re.findall(rf"(?<![\w/.$-])(?:{folders})/[\w./-]+", text)]
    paths += [name.replace(".", "/") for name in re.findall(r"python -m ((?:maxqwen|benchmarks|tools)[\w.]*)", text)]
    targets = " ".join(re.findall(r"(?m)(?:`|^)make((?: [a-z-]+\b)+)(?=`|$|  | [A-Z]+=)", text)).split()
    known = re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())
    absent = [path for path in paths if not (ROOT / path).exists() and not (ROOT / f"{path}.py").exists()]
    return absent + [target for target in targets if target not in known]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_paths_and_targets_that_a_page_names_exist(page):
    assert missing_names(page.read_text()) == []


def test_a_name_that_does_not_exist_is_found():
    text = "`maxqwen/errors.py`, tests/gone.py. `python -m maxqwen.gone`, `make lint gone` and runs/configs/mine."
    assert missing_names(text) == ["tests/gone.py", "maxqwen/gone", "gone"]
