"""The package works away from the checkout."""

import json
import os
import shutil
import site as python_site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.http import CLIENT
from tests.support.site import Site

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def test_a_site_runs_from_an_installed_wheel_even_with_a_model_that_cannot_chat(
    tmp_path, tiny_model, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT], check=True
    )
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    # Borrows the dependencies. A folder named this way has no .pth file read, so the checkout stays unseen.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(python_site.getsitepackages()[0] + os.linesep)
    where = subprocess.check_output(
        [python, "-c", "import serving; print(serving.__file__)"], cwd=tmp_path, text=True
    )
    assert where.startswith(str(packages))
    assert (packages / "fleetops/deploy/nginx/fleetops.conf").exists()

    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    site = Site(tmp_path, program=str(tmp_path / "venv/bin/fleetops"))
    try:
        site.start("--model", str(base), from_nothing=True)
        answer = json.loads(site.run_printed("A first request:"))
        assert (answer["object"], answer["usage"]["completion_tokens"]) == ("text_completion", 40)
        assert "The operating record" in CLIENT.get(site.url).text
        assert CLIENT.get(site.url + "/static/style.css").content == (ROOT / "static/style.css").read_bytes()
        assert "Entry" in site.run_printed("A first decision:")
    finally:
        site.close()
