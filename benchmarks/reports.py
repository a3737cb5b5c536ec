"""What reports cost."""

import shutil
from functools import partial
from tempfile import TemporaryDirectory

import circuit_plugin as cp

from .measure import GPT2, Figures, forward_seconds, plain_pass, ratio, reference_pairs, timed


def report() -> Figures:
    """GPT-2 on the reference pairs, ranked by EAP-IG. With Chromium on the PATH, also the time to open a page."""
    model, (train, test) = cp.load(GPT2), reference_pairs()
    ranking, forward = cp.discover(model, train, "eap-ig"), forward_seconds(model, test)
    with TemporaryDirectory() as folder:
        alone, _ = timed(partial(cp.evaluate, model, test, ranking.top(300)))
        whole, _ = timed(lambda: cp.study(model, test, ranking, circuit=300).save(folder))  # with its imports
        figures = {"report_adds_F": (whole - alone) / forward}
        figures["mib_curve_F"] = ratio(partial(cp.mib_curve, model, test, ranking), plain_pass(model, test), 3)
        page = cp.study(model, test[:16], ranking, circuit=1000).save(folder)
        figures["megabytes_at_1000_edges"] = page.stat().st_size / 1e6
        if chromium := shutil.which("chromium"):
            from playwright.sync_api import sync_playwright

            with sync_playwright() as playwright:
                tab = playwright.chromium.launch(
                    executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
                ).new_page()
                figures["seconds_to_open"], _ = timed(lambda: (tab.goto(page.as_uri()), tab.screenshot()))
    return figures
