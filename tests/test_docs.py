import re
from pathlib import Path

import griffe
import pytest

from tools.__main__ import PAGES
from tools.api_reference import entry

ROOT = Path(__file__).parents[1]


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
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in (ROOT / "README.md").read_text()
    ] == []
