"""The system's Chromium, driven by Playwright."""

from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

from evenhand_service.dashboard.session_tokens import sign_in_link

# Chromium otherwise calls its maker's servers as it starts.
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium(path):
    with (
        sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=path, args=_QUIET)) as browser,
    ):
        yield browser


def sign_in(page, admin):
    """`admin` is an HTTP client with the admin token."""
    code = admin.post("/v1/sign-in-code").raise_for_status().json()["code"]
    page.goto(sign_in_link(str(admin.base_url), code))
    page.wait_for_selector("#sign-out")
