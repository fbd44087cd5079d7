import os

from playwright.sync_api import sync_playwright
from support import need_program, network

MARKUP = "<img src=x onerror=\"document.title='run'\">"


def test_the_page_opens_offline_with_the_result_first_and_users_text_as_text(shell):
    chromium = need_program("chromium")
    shell.write("job.yaml", f"name: |-\n  {MARKUP}\n")
    done = shell.run("job=job.yaml", *network("Small"), "warm.mode=coverage")
    page_url = (done.directory / "report.html").as_uri()
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=os.getuid() != 0)
        page = browser.new_context(offline=True).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(page_url)
        assert page.locator("h1").inner_text() == f"{MARKUP} ok"
        assert page.locator("h2").all_inner_texts() == ["Result", "Plots", "Settings", "Provenance"]
        widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
        assert widths and all(widths)
        assert [url for url in asked if not url.startswith("data:")] == [page_url]
