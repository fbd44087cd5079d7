import os
from contextlib import contextmanager

from made_traces import launched, mark, text
from playwright.sync_api import sync_playwright
from support import need_program

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@contextmanager
def opened(report):
    """Offline. The page must ask for nothing else, and its script must not fail."""
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(
            executable_path=need_program("chromium"), args=flags, chromium_sandbox=os.getuid() != 0
        )
        page = browser.new_context(offline=True).new_page()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report.as_uri())
        yield page
        assert [url for url in asked if not url.startswith("data:")] == [report.as_uri()] and not errors


def test_the_page_opens_offline_with_the_result_first_and_users_text_as_text(shell):
    shell.write("job.yaml", f"name: |-\n  {MARKUP}\n")
    done = shell.run("job=job.yaml", "stage=auto_settings", "model=llama3_8b", "device=h200")
    with opened(done.directory / "report.html") as page:
        assert page.locator("h1").inner_text() == MARKUP
        assert page.locator(".answer").inner_text().startswith("With megatron, use dp")
        assert page.locator("h2").all_inner_texts() == ["Result", "Plots", "Settings", "Provenance"]
        widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
        assert widths and all(widths)
        page.set_viewport_size({"width": 390, "height": 800})
        edges = page.locator("img").evaluate_all("images => images.map(image => image.getBoundingClientRect().right)")
        assert max(edges) <= 390


def test_a_profiles_timeline_zooms_and_its_tables_sort(shell):
    events = [mark(0, 0, 3_000_000)]
    for number in range(30_000):
        inputs = {"Input Dims": [[8, 8], [8, 1 + number % 3]], "Input type": ["float"] * 2}
        events += launched(
            f"{MARKUP}'{number}",
            100 * number,
            100 * number + 10,
            (50, 0.01, 5)[number % 3],
            number,
            "aten::mm",
            **inputs,
        )
    shell.write("trace.json", text(events, indent=None, device="NVIDIA H100"))
    report = shell.run("job=analyze_traces", "profile.traces=trace.json").directory / "report.html"
    assert report.stat().st_size < 2 * 2**20
    with opened(report) as page:
        timeline, canvas = page.locator("figure.timeline"), page.locator("canvas")
        canvas.hover(position={"x": 500, "y": 66})
        assert page.locator("output").inner_text().startswith(MARKUP)
        picture = canvas.screenshot()
        page.mouse.wheel(0, -100)
        page.wait_for_selector("figure.timeline[data-shown-us='2100000']")
        assert canvas.screenshot() != picture
        page.get_by_text("Whole step").click()
        assert timeline.get_attribute("data-shown-us") == "3000000"

        table = page.locator(".long table").first
        for expected in (["500 ms", "50 ms", "100 µs"], ["100 µs", "50 ms", "500 ms"]):
            table.get_by_text("time", exact=True).click()
            assert table.locator("tbody td:nth-child(3)").all_inner_texts() == expected
        assert page.title() == "analyze_traces: trace.json (ok)" and page.get_by_alt_text("Roofline").count() == 1
