import re
import shutil

import pytest

from tests.docs.pages import PAGES
from tests.support.images import FIXTURES
from tests.support.processes import ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_has_valid_links_and_runnable_snippets(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    shutil.copytree(ROOT / "models", tmp_path / "models")
    shutil.copytree(FIXTURES / "photos", tmp_path / "my_photos")
    shutil.copy(FIXTURES / "labels" / "grey8.png", tmp_path / "street.png")
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        namespace = {}
        exec(snippet, namespace)
        namespace.get("get_config", dict)()
