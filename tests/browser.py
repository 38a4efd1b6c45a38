"""Open a report as its reader would."""

import os
import shutil
import subprocess
import tempfile

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def rendered(page):
    """The page's DOM once headless Chromium has loaded it."""
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = [chromium, *flags, *QUIET, "--dump-dom", page.resolve().as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
