import re
import runpy

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("datasets/*.md")]


def test_the_layer_reference_is_current():
    maker = runpy.run_path(ROOT / "docs" / "make_layer_reference.py")
    assert maker["PAGE"].read_text() == maker["page"](), "run docs/make_layer_reference.py"


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [text.lower().replace(" ", "-") for text in headings], page
