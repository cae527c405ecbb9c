"""The documentation pages, and the commands in their shell blocks."""

import re
import shlex

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_commands(page):
    """Return the module name and the flags of each `python -m launch.NAME` command on `page`."""
    text = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    matches = re.findall(r"^python -m launch\.(\w+)(.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [(name, shlex.split(arguments, comments=True)) for name, arguments in matches]
