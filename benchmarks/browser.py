"""Starts a headless Chromium that reaches only loopback, for the pages' benchmarks and tests."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from selenium import webdriver

MISSING = "Chromium and chromedriver are not on the PATH"


def start() -> webdriver.Chrome | None:
    """Returns None if it is not installed."""
    from selenium import webdriver  # The other benchmarks run without it.

    driver = shutil.which("chromedriver")
    binary = shutil.which("chromium") or shutil.which("google-chrome")
    if not (driver and binary):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--disable-background-networking")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
