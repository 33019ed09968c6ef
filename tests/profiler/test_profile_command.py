"""`taper profile`: its report, its trace in a trace reader, and its page in a browser."""

import codecs
import json
import shutil
from pathlib import Path

import pytest
import torch
from hta.trace_analysis import TraceAnalysis
from selenium import webdriver
from selenium.webdriver.common.by import By
from torch import nn

import taper
from oracle import command, data, report, save

SAVED = Path(__file__).parent.parent / "data/profile-1.json"
HOSTILE = ("</script><script>fell=1</script>", "<!--<script>", '<img src=x onerror="fell=1">', "</script>")
FLOPS = 2 * 64 * (32 * 512 + 3 * 512 * 512)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    inner = nn.Sequential()
    for index, name in enumerate(HOSTILE):
        inner.add_module(name, nn.Sequential(nn.Linear(512 if index else 32, 512), nn.Tanh()))
    save(folder / "m.pt2", nn.Sequential(inner, nn.LayerNorm(512)).eval(), torch.randn(64, 32))
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_report():
    facts = report("profile", "m.pt2", "--runs", 50, "--threads", 1)
    assert (facts["runs"], facts["flops"], facts["machine"]["threads"]) == (50, FLOPS, 1)
    for rows in ("operators", "modules", "sources", "kernels"):
        assert 0 < sum(row["self_ms"] for row in facts[rows]) <= facts["self_ms"] * 1.0001
    assert sum(row["self_ms"] for row in facts["operators"]) == pytest.approx(facts["wall_ms"], rel=0.05)
    modules = {row["name"]: row for row in facts["modules"]}
    assert modules["0"]["flops"] == FLOPS and modules["0"]["self_ms"] == 0
    assert modules["0"]["total_ms"] == pytest.approx(
        sum(modules[f"0.{name}"]["total_ms"] for name in HOSTILE)
    )
    product = next(row for row in facts["kernels"] if row["modules"][0] == "0.</script>.0")
    assert product["modules"] == ["0.</script>.0", "0.</script>.1"]
    assert (product["fuses"], product["shapes"]) == ("linear tanh", "[64, 512] [512] -> [64, 512]")
    limit = facts["machine"]["flops_per_second"]["float32"]
    assert product["share_of_limit"] >= product["flops"] / limit / (product["total_ms"] / 1e3) * 0.999
    assert facts["peak_bytes"] == sum(held["bytes"] for held in facts["alive_at_peak"]) >= 2 * 64 * 512 * 4

    text = command("profile", "m.pt2", "--runs", 2).stdout
    for part in (
        "taper::packed_linear [linear tanh]",
        "\nModule ",
        "\n0.</script>.0 ",
        "\nSource line ",
        ".{0 1}",
    ):
        assert part in text


def test_winograds_method_counts_as_the_direct_one_throughout(tmp_path):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)).eval()
    save(tmp_path / "c.pt2", model, torch.randn(1, 64, 56, 56))
    facts = report("profile", tmp_path / "c.pt2", "--runs", 2, "--threads", 1)
    (row,) = (
        row for row in facts["operators"] if "winograd" in row["name"] and "relu" in row.get("fuses", "")
    )
    assert row["flops"] == 2 * 64 * 64 * 9 * 56 * 56
    peak = facts["machine"]["flops_per_second"]["float32"]
    for each in (row, *facts["modules"], *facts["kernels"]):
        least_ms = each["counted_ms"] * (each["share_of_limit"] or 0)
        assert least_ms >= each["flops"] / peak * 1e3 * 0.999, each
    assert "counted as the direct one" in command("profile", tmp_path / "c.pt2", "--runs", 1).stdout


def test_advice_fits_the_cause(tmp_path):
    def advice(work):
        with taper.profiler.profile(with_flops=True) as prof:
            work()
        prof.export_chrome_trace(tmp_path / "t.json")
        return " ".join(a["text"] for a in json.loads((tmp_path / "t.json").read_text())["taper"]["advice"])

    x, wide = data(taper, 1, 2048), data(taper, 600, 600).double()
    program = taper.load(save(tmp_path / "wide.pt2", nn.Linear(2048, 2048), torch.ones(1, 2048)))
    program(x)
    causes = {
        "int8-weight": lambda: [program(x) for _ in range(50)],
        "taper.compile": lambda: [wide.sin().cos() for _ in range(10)],
        "float64": lambda: [wide @ wide for _ in range(3)],
        "Warm up": lambda: [taper.load("m.pt2") for _ in range(5)],
    }
    for cure, work in causes.items():
        said = advice(work)
        assert [known for known in causes if known in said] == [cure], said


def test_comparing_models_and_saved_profiles():
    command("quantize", "m.pt2", "q.taper", "--scheme", "int8-dynamic", "--sensitive", 0)
    before = report("profile", "m.pt2", "--runs", 3, "--trace", "before.trace")
    Path("before.json").write_bytes(
        codecs.BOM_UTF8 + json.dumps(before, indent=1).replace("\n", "\r\n").encode()
    )
    for baseline in ("before.json", "before.trace", "m.pt2"):
        facts = report("profile", "q.taper", "--compare", baseline, "--runs", 3)
        assert (facts["before"], facts["after"]) == (baseline, "q.taper")
        assert baseline == "m.pt2" or facts["before_ms"] == pytest.approx(before["wall_ms"])
        operators = {row["name"].split()[0]: row for row in facts["operators"]}
        assert (
            operators["taper::packed_linear"]["after_ms"]
            == operators["taper::quantized_matmul"]["before_ms"]
            == 0
        )
        module = next(row for row in facts["modules"] if row["name"] == "0.</script>.0")
        assert module["before_ms"] > 0 and module["after_ms"] > 0
    assert "(1.00x)" in command("profile", "--compare", "before.json", "before.trace").stdout


def test_a_profile_of_version_1_opens():
    facts, saved = report("profile", SAVED, "--compare", SAVED), json.loads(SAVED.read_text())
    assert saved["version"] == 1 and facts["after_ms"] == saved["wall_ms"]
    assert facts["operators"] and sum(row["before_ms"] for row in facts["operators"]) == pytest.approx(
        saved["self_ms"]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("m.pt2 --html none/p.html", 1, "none/p.html: cannot create"),
        ("m.pt2 --trace .", 1, "not a regular file"),
        ("m.pt2 --compare none.json", 1, "none.json: cannot open"),
        ("m.pt2 --compare other.json", 1, "other.json: this is not a profile of Taper's"),
        ("m.pt2 --compare newer.json", 1, "format version 2"),
        ("m.pt2 --compare cut.json", 1, "cut.json: the JSON is broken"),
        ("m.pt2 --compare negative.json", 1, "'wall_ms' is not a time"),
        ("saved.json", 1, "can only be compared"),
        ("m.pt2 --runs 0", 2, "runs"),
    ],
)
def test_refusals(arguments, status, message):
    saved = json.loads(SAVED.read_text())
    files = {"saved": saved, "other": {"traceEvents": []}, "newer": saved | {"version": 2}}
    for name, content in (files | {"negative": saved | {"wall_ms": -1}}).items():
        Path(f"{name}.json").write_text(json.dumps(content))
    Path("cut.json").write_text(json.dumps(saved)[:200])
    result = command("profile", *arguments.split(), status=status)
    assert message in result.stderr and not result.stdout and not list(Path().glob(".taper-*"))


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_holistic_trace_analysis_opens_the_trace(name, tmp_path):
    program, x = taper.load("m.pt2").requires_grad_(), data(taper, 64, 32)
    schedule = taper.profiler.schedule(wait=0, warmup=1, active=3)
    with taper.profiler.profile(schedule=schedule, record_shapes=True, profile_memory=True) as prof:
        prof.add_metadata_json("distributedInfo", '{"rank": 3}')
        for _ in range(4):
            program(x).sum().backward()
            prof.step()
    prof.export_chrome_trace(tmp_path / name)
    analysis = TraceAnalysis(trace_dir=str(tmp_path), include_last_profiler_step=True)
    assert analysis.get_profiler_steps() == [1, 2, 3]
    frame, symbols = analysis.t.get_trace(3), analysis.t.symbol_table.get_sym_id_map()
    for row in (row for row in prof.key_averages() if row.kind in ("kernel", "program", "backward")):
        found = frame[frame["name"] == symbols[row.key]]
        assert len(found) == row.count and set(found["iteration"]) == {1, 2, 3}
        # It rounds both ends of each to whole microseconds.
        assert found["dur"].sum() == pytest.approx(row.cpu_time_total, abs=2 * row.count)


def test_the_commands_trace_links_and_nests(tmp_path):
    command("profile", "m.pt2", "--runs", 2, "--trace", tmp_path / "t.json")
    assert TraceAnalysis(trace_dir=str(tmp_path), include_last_profiler_step=True).get_profiler_steps() == [
        0,
        1,
    ]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(event.get("args", {}).get("FLOPs", 0) for event in events) == 2 * FLOPS

    x = data(taper, 4, 4, grad=True)
    with taper.profiler.profile() as prof:
        x.tanh().sum().backward()
    prof.export_chrome_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    at = {event["ts"]: event["name"].split()[-1] for event in events if event["ph"] == "X"}
    ends = [at[event["ts"]] for event in events if event.get("cat") == "fwdbwd"]
    assert (ends[0].startswith("aten::sum"), ends[1:]) == (
        True,
        ["SumBackward", "aten::tanh", "TanhBackward"],
    )


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser")
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--window-size=1280,1600",
        *offline,
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    driver_path = shutil.which("chromedriver")
    assert driver_path, "chromedriver is missing"
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield driver


def visit(browser, path):
    browser.get(Path(path).absolute().as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert "NaN" not in browser.find_element(By.TAG_NAME, "body").text
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


@pytest.mark.unsanitized
def test_the_page_in_a_browser(browser):
    shutil.copy("m.pt2", "<b>&amp;.pt2")
    command("profile", "<b>&amp;.pt2", "--runs", 5, "--html", "p.html", "--compare", SAVED)
    find = visit(browser, "p.html")
    assert find("h1")[0].text == browser.title == "Profile of <b>&amp;.pt2"
    assert len(find("#roofline circle")) == 4 and find("#memory path.area")[0].size["width"] > 300
    assert "[64, 512]" in find("#alive")[0].text and "0.</script>.0" in find("#module-changes")[0].text

    find("#tabs button")[1].click()
    assert {f"0.{name}" for name in HOSTILE} <= {
        cell.get_property("textContent") for cell in find("#table td")
    }
    find("#table th button")[2].click()
    assert find("#table td")[0].text == "0"  # The largest total.

    matmul = find("#flame rect[fill='var(--matmul)']")[3]
    webdriver.ActionChains(browser).move_to_element(matmul).perform()
    assert "0.</script>.0" in find("#tip")[0].text and "of the machine's limit" in find("#tip")[0].text
    matmul.click()
    assert "</script>" in [label.text for label in find("#flame text.label")]
    (zoomed,) = find("#flame rect[fill='var(--matmul)']")
    assert zoomed.size["width"] > 1000
    find("#unzoom")[0].click()
    assert len(find("#flame rect[fill='var(--matmul)']")) == 4

    assert (len(find("script")), find("img"), browser.execute_script("return window.fell")) == (2, [], None)
    assert browser.get_log("browser") == []


@pytest.mark.unsanitized
def test_pages_of_little_or_much(browser, tmp_path):
    x = taper.ones(1)
    for calls, options in (
        (0, {}),
        (3, {"with_flops": True}),
        (60_000, {"profile_memory": True, "max_events": 170_000}),
    ):
        with taper.profiler.profile(**options) as prof:
            for _ in range(calls):
                x.neg()
        prof.export_html(tmp_path / "p.html")
        find = visit(browser, tmp_path / "p.html")
        assert ("aten::neg" in find("#table")[0].text) == (calls > 0)
        assert (
            ("left out" in find("#flame-note")[0].text)
            == ("dropped" in find("#dropped")[0].text)
            == (calls > 3)
        )
    command("profile", SAVED, "--compare", SAVED, "--html", tmp_path / "p.html")
    assert "Before" in visit(browser, tmp_path / "p.html")("#comparison")[0].text
