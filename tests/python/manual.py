"""What the manual tells its readers to type."""

import os
import re
import shlex
import sys

from support import BUILD, ROOT, output_of


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def type_in(script, folder, *under, **variables):
    """Runs it in a shell whose folder has the examples, with `folder`/bin first on the PATH. What
    stands in brackets is given, and N is 2."""
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    script = re.sub(r"\[--.*", lambda found: re.sub(r"[][]", "", found[0]), script)
    script = re.sub(r" N\b", " 2", script)
    places = [folder / "bin", BUILD / "bin", os.path.dirname(sys.executable), os.environ["PATH"]]
    variables |= {"PATH": ":".join(map(str, places)), "PYTHONPATH": ":".join(sys.path)}
    return output_of(
        *under, "sh", "-ec", f"exec 2>&1\n{script}", cwd=folder, timeout=3000, **variables
    )


def options_of_job(page, script, model):
    """Those of the page's command, for that model. A test adds its own sizes, which then win."""
    (command,) = snippets(f"jobs/{page}.md", "sh")
    words = shlex.split(command)
    assert words[:2] == ["torchrun", "--nproc-per-node"] and words[3] == f"examples/{script}"
    words[words.index("--model") + 1] = model
    return words[4:]
