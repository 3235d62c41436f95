"""Chromium, for the tests of pages."""

import pytest

from benchmarks import browser as chromium


@pytest.fixture(scope="module")
def browser():
    started = chromium.start()
    if started is None:
        pytest.skip(chromium.MISSING)
    with started:
        yield started


def set_screen(browser, width):
    """A narrow screen is a phone's, with touch."""
    is_phone = width < 500
    screen = {"width": width, "height": 740, "deviceScaleFactor": 1, "mobile": is_phone}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})


def texts(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector)]
