"""Chromium opens a report, and works its controls."""

import html
import json
import re

from referees import CORIOLANUS, lmsmith, run

MARKUP = "</script><!-- <img src=x onerror='document.title=1'> &amp;"

# Runs after the page's own script, and leaves what it saw in the page.
PROBE = """<script>
const seen = {errors: []};
window.onerror = (message) => seen.errors.push(message);
const all = (selector) => [...document.querySelectorAll(selector)];
const curves = () => all("#loss .curve").map((curve) => curve.points.length);
const set = (id, field, value) => {
  byId(id)[field] = value;
  byId(id).dispatchEvent(new Event("input", {bubbles: true}));
  if (/NaN|Infinity|undefined/.test(byId("plots").innerHTML)) seen.errors.push(`bad geometry after ${id}=${value}`);
};
seen.plots = all("#plots svg").map((plot) => plot.id);
seen.curves = curves();
seen.samples = all("#samples pre").map((sample) => sample.textContent);
seen.differing = all(".differs td:first-child").map((cell) => cell.textContent);
seen.images = all("img").length;
for (const axis of ["tokens", "seconds", "step"]) set("axis", "value", axis);
for (const box of ["logarithmic", "outliers"]) set(box, "checked", true);

const plot = byId("loss"), box = plot.getBoundingClientRect();
plot.setPointerCapture = () => {};  // which only a real pointer allows
for (const [type, share] of [["down", 0.3], ["move", 0.5], ["up", 0.5]]) {
  plot.dispatchEvent(new PointerEvent(`pointer${type}`, {clientX: box.left + share * box.width}));
}
seen.zoomed = curves();
seen.tooltip = byId("tooltip").textContent;
plot.dispatchEvent(new MouseEvent("dblclick"));
all("#summary input")[0].click();
seen.hidden = curves();
document.body.replaceChildren(html("output", {}, JSON.stringify(seen)));
</script>"""


def open_in_browser(page):
    page.write_text(page.read_text().replace("</body>", PROBE + "</body>"))
    offline = ("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND")
    profile = f"--user-data-dir={page.parent / 'profile'}"
    dom = run("chromium", "--headless", "--no-sandbox", *offline, profile, "--dump-dom", page.as_uri()).stdout.decode()
    return json.loads(html.unescape(re.search("<body><output>(.*)</output>", dom)[1]))


def test_two_runs_are_plotted_and_text_stays_text(tmp_path):
    for name, steps in (("short", 1), ("long", 100)):
        shape = ("--layers", 1, "--width", 64, "--seq", 16, "--batch", 2)
        lmsmith("train", "--data", CORIOLANUS, "--out", tmp_path / name, *shape, "--steps", steps)
    (tmp_path / "long/samples.jsonl").write_text(json.dumps({"step": 100, "text": MARKUP}) + "\n")
    lmsmith("report", "short", "long", "--out", "report.html", cwd=tmp_path)

    seen = open_in_browser(tmp_path / "report.html")
    assert seen["errors"] == []
    assert seen["plots"] == ["loss", "val_loss", "val_bpb", "lr", "grad_norm", "tok_per_s"]
    assert seen["curves"] == [1, 100]
    assert seen["samples"][-1] == MARKUP and seen["images"] == 0
    assert "steps" in seen["differing"] and "width" not in seen["differing"]
    assert len(seen["zoomed"]) == 1 and 10 < seen["zoomed"][0] < 50
    assert "at step" in seen["tooltip"]
    assert seen["hidden"] == [100]
