"""Make docs/report.png, the README's picture: the tops of two reports on the practice run. Needs Chromium."""

import io
import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from practice import make

import ckpttool

PICTURE = Path(__file__).resolve().parents[1] / "docs/report.png"
RUN_SIZE, CHANGE_SIZE = (960, 530), (800, 575)  # Each ends just below its first figure.


def screenshot(browser, report, size):
    tab = browser.new_page(viewport={"width": size[0], "height": size[1]}, color_scheme="light")
    tab.goto(report.path.resolve().as_uri())
    return Image.open(io.BytesIO(tab.screenshot()))


def main():
    picture = Image.new("RGB", (RUN_SIZE[0] + CHANGE_SIZE[0], CHANGE_SIZE[1]), "white")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        make(Path(folder))
        os.chdir(folder)
        run = ckpttool.report("runs/llama", destination="run.html")
        change = ckpttool.report("runs/llama@100", "runs/llama@best", destination="change.html")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        picture.paste(screenshot(browser, run, RUN_SIZE), (0, 0))
        picture.paste(screenshot(browser, change, CHANGE_SIZE), (RUN_SIZE[0], 0))
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
