"""The page, in headless Chromium. CHROMIUM names the browser, if it is not on the PATH."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)
MARKUP = '<img src="x" onerror="document.title = 1"> A fox.'


@pytest.fixture
def page(server):
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "install Chromium, or set CHROMIUM"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=quiet).new_page()
        problems, urls = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.link)
        expect(page.get_by_text("Running on the CPU")).to_be_visible()
        yield page
    assert problems == []
    assert all(url.removeprefix("blob:").startswith(server.url) for url in urls)


def play_newest(page, count):
    """Waits for the gallery to have so many videos, plays the newest, and returns its card and its seconds."""
    cards = page.locator("#gallery li")
    expect(cards).to_have_count(count)
    seconds = cards.first.locator("video").evaluate(
        """async (video) => {
            video.muted = true;
            await video.play();
            while (video.currentTime < 0.1) await new Promise((done) => video.ontimeupdate = done);
            return video.videoWidth && video.duration;
        }"""
    )
    return cards.first, seconds


def test_a_first_visit_leads_to_a_video_from_a_prompt_and_from_a_photo_and_to_a_continuation(server, page):
    assert "token" not in page.url
    form = page.get_by_role("form", name="New video")
    form.get_by_label("Seconds").fill("2")
    form.get_by_label("Prompt").fill(MARKUP)
    expect(form.locator(".estimate")).to_contain_text("2 s")
    expect(form.locator(".warnings")).to_contain_text("H3 was trained on clips of 4 to 15 s")
    page.keyboard.press("Control+Enter")
    card, seconds = play_newest(page, 1)
    assert seconds == pytest.approx(2, abs=0.05)
    expect(card.locator(".prompt")).to_have_text(MARKUP)

    photo = {"name": f"{MARKUP}.png", "mimeType": "image/png", "buffer": server.photo.read_bytes()}
    page.locator("#files").set_input_files(photo)
    expect(form.locator("#attachments .name")).to_have_text(photo["name"])
    form.get_by_role("button", name="Make the video").click()
    card, _ = play_newest(page, 2)
    assert page.title() == "h3run"

    card.get_by_role("button", name="Continue").click()
    page.get_by_label("Seconds to add").fill("1")
    page.get_by_role("button", name="Add to the queue").click()
    card, seconds = play_newest(page, 3)
    assert seconds == pytest.approx(3, abs=0.05)
    with page.expect_download() as download:
        card.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes()[4:8] == b"ftyp"


def test_on_a_phone_it_follows_the_queue_through_a_reload_and_a_restart(server, page):
    page.set_viewport_size({"width": 360, "height": 740})
    form = page.get_by_role("form", name="New video")
    form.get_by_label("Prompt").fill("A fox.")
    form.get_by_role("button", name="Use H3's structure").click()
    expect(form.get_by_label("Prompt")).not_to_have_value("A fox.")
    form.get_by_label("Passes").fill("500")
    form.get_by_label("Seconds").fill("15")
    form.get_by_role("button", name="Make the video").click()
    expect(page.get_by_alt_text("Preview of the video so far")).to_be_visible()

    page.reload()
    expect(form.get_by_label("Passes")).to_have_value("500")
    server.restart()
    form.get_by_label("Passes").fill("1")
    form.get_by_label("Seconds").fill("2")
    form.get_by_role("button", name="Make the video").click()
    expect(page.locator("#queue li")).to_have_count(2)
    page.get_by_role("button", name="Cancel").first.click()
    card, _ = play_newest(page, 1)

    card.get_by_role("button", name="New seed").click()
    for count, action in enumerate(["Redo a range", "Upscale"], start=2):
        card, _ = play_newest(page, count)
        card.get_by_role("button", name=action).click()
        expect(page.locator("dialog .estimate")).to_contain_text("to make")
        page.get_by_role("button", name="Add to the queue").click()
    card, _ = play_newest(page, 4)
    expect(card.locator(".facts")).to_contain_text("128×64")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
