import re
from pathlib import Path

from maxqwen.config.manual import settings_page

ROOT = Path(__file__).parents[1]


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), "run `make settings`"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in (ROOT / "README.md").read_text()
    ] == []
