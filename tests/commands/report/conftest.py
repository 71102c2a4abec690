import pytest
from support.report_pages import Page


@pytest.fixture
def page(cli, tmp_path):
    """Runs `report` and gives the page, with the command's JSON as its `result`."""

    def make(*arguments):
        outcome = cli("report", *arguments, "-o", tmp_path / "page.html", "--force", "--json")
        assert outcome.code == 0, outcome.err
        made = Page(tmp_path / "page.html")
        made.result = outcome.json
        return made

    return make
