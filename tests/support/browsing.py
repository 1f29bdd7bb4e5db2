"""Accessibility checks of a page in Chromium."""

from axe_playwright_python.base import AXE_SCRIPT

# Return only the violations, because the whole report is slow to transfer from the browser.
VIOLATIONS = """async () => {
    const report = await axe.run({resultTypes: ["violations"]})
    return report.violations.map(each => [each.id, each.nodes[0].html])
}"""


def assert_accessible(page):
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    assert page.evaluate(VIOLATIONS) == [], page.url
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
