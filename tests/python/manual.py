"""What the manual tells its readers to type."""

import re
import shlex

from support import ROOT


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def options_of_job(page, script, model):
    """Those of the page's command, for that model. A test adds its own sizes, which then win."""
    (command,) = snippets(f"jobs/{page}.md", "sh")
    words = shlex.split(command)
    assert words[:2] == ["torchrun", "--nproc-per-node"] and words[3] == f"examples/{script}"
    words[words.index("--model") + 1] = model
    return words[4:]
