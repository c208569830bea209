"""Headless Chromium, as installed on this computer. It reaches nothing but loopback."""

import os
from contextlib import contextmanager

from tests.tools import missing, program

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium(folder):
    # Given both programs, Selenium neither looks for a download nor reports its use.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    try:
        from selenium import webdriver
    except ImportError:
        missing("selenium")
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in (*_FLAGS, *as_root, f"--user-data-dir={folder / 'chromium'}"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1280, height=900, scheme="light"):
        self.resize(width, height)
        scheme = {"name": "prefers-color-scheme", "value": scheme}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.driver.get(url)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def value_of(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def texts(self, selector):
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.value_of(f"{found}.map((each) => each.textContent)", selector)

    def text(self, selector="body"):
        return " ".join(self.texts(selector))

    def click(self, label):
        self.driver.find_element("partial link text", label).click()

    def press(self, *keys):
        from selenium.webdriver import ActionChains, Keys

        named = (getattr(Keys, key) if key.isupper() else key for key in keys)
        ActionChains(self.driver).send_keys(*named).perform()

    def errors(self):
        """What the console has shown since the last call, breaches of the page's policy too."""
        logged = self.driver.get_log("browser")
        return [each["message"] for each in logged if each["level"] == "SEVERE"]
