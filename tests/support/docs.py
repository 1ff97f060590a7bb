import re
import subprocess
import sys

from tests.support.server import ROOT


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def run_example(name, *args, **options):
    """What a script in examples/ prints."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *args]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
