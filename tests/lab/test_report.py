import csv
import json
import shutil
import tomllib

import pytest

from rollbox.lab import results, samples
from rollbox.settings import load_settings
from tests.lab.synthetic import KNEE, POOL, SERVICE, true_percentile, write_sweep
from tests.support.browser import open_page
from tests.support.timing import eventually


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("lab") / "known", group_size=4)


@pytest.fixture
def small(tmp_path):
    return write_sweep(tmp_path / "small", 10, densities=[1, 2], repeats=2)


@pytest.fixture
def report(lab):
    def run(*arguments):
        code, out, err = lab("report", *arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return run


def test_the_known_knee_percentiles_and_cost_are_found(known, report):
    found = report(known, "--price", "3.6")
    assert [knee["density"] for knee in found["knees"]] == [KNEE]
    assert found["recommendations"][0]["cell"]["density"] == KNEE
    for cell in found["cells"]:
        density = cell["cell"]["density"]
        for which, error in ((50, 0.06), (99, 0.1), (99.9, 0.2)):
            truth = true_percentile(density, which)
            assert cell["latency"][f"p{which}"]["value"] == pytest.approx(truth, rel=error)
        assert cell["cost_per_million"] == pytest.approx(1000 * SERVICE / min(density, KNEE), rel=0.05)
        # The slowest of four exponentials takes 1 + 1/2 + 1/3 + 1/4 times their mean.
        assert cell["groups"]["idle_share"] == pytest.approx(1 - 12 / 25, abs=0.02)
        assert (cell["groups"]["count"], cell["groups"]["completion"]["p99.9"]) == (1500, None)
    assert json.loads((known / "report.json").read_text()) == found


@pytest.mark.parametrize(
    ("objective", "density"), [("130ms", 16), ("p50=10ms", 8), ("group-p50=50ms", 16), ("1ms", None)]
)
def test_the_highest_density_that_meets_the_objective_is_recommended(known, report, objective, density):
    (advice,) = report(known, "--objective", objective)["recommendations"]
    assert advice["settings"].get("max_sandboxes") == (density and density + POOL)


def test_the_summary_ends_with_settings_that_load(known, lab):
    _, out, _ = lab("report", known, "--objective", "130ms")
    assert load_settings(tomllib.loads(out[out.index("# rollbox's") :])).max_sandboxes == 16 + POOL


@pytest.mark.parametrize(
    ("options", "machines", "most"),
    [
        ({"pools": [5]}, 1, 13),
        ({"policies": ["core"]}, 1, 8),
        ({"disk": "1GiB"}, 1, 8),
        ({"vary": {"max_sandboxes": [3]}}, 1, 3),
        ({}, 4, 2 + POOL),
    ],
)
def test_the_recommended_limit_leaves_each_engine_as_it_was_measured(
    tmp_path, report, options, machines, most
):
    manifest = write_sweep(tmp_path / "run", 10, densities=[8], repeats=1, **options) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"machines": 1', f'"machines": {machines}'))
    assert report(manifest.parent)["recommendations"][0]["settings"]["max_sandboxes"] == most


def test_quick_failures_count_against_the_objective(tmp_path, report):
    folder = write_sweep(
        tmp_path / "run", 200, densities=[8, 16], fail=lambda cell: 0.05 * (cell.density > 8)
    )
    found = report(folder, "--objective", "10s")
    assert [(cell["rollouts"], cell["failures"]) for cell in found["cells"]] == [
        (600, {}),
        (600, {"error": 30}),
    ]
    assert found["recommendations"][0]["cell"]["density"] == 8
    assert "30 of 1,200 rollouts failed" in found["warnings"][0]


def test_failures_that_a_median_would_hide_are_neither_recommended_nor_called_quicker(tmp_path, report):
    base = write_sweep(tmp_path / "base", 100, densities=[8, 16, 32])
    folder = write_sweep(
        tmp_path / "run", 100, densities=[8, 16, 32], fail=lambda cell: 0.4 * (cell.density > 8)
    )
    found = report(folder, "--objective", "p50=10s", "--against", base)
    assert [cell["verdict"] for cell in found["cells"]] == ["meets", "too many fail", "too many fail"]
    assert found["recommendations"][0]["cell"]["density"] == 8
    medians = [each["verdict"] for each in found["comparison"]["differences"] if each["measure"] == "p50"]
    assert medians == ["noise", "too many fail", "too many fail"]


def test_a_cell_that_falls_behind_its_open_loop_is_not_recommended(tmp_path, report):
    found = report(write_sweep(tmp_path / "run", 200, densities=[2, 4], rate=300), "--objective", "p50=10s")
    assert [cell["verdict"] for cell in found["cells"]] == ["falls behind", "meets"]
    folder = write_sweep(tmp_path / "more", 10, densities=[2, 4], rate=3000)
    for objective in ([], ["--objective", "p50=10s"]):
        assert "No density kept up" in report(folder, *objective)["recommendations"][0]["headline"]


def test_too_few_samples_give_no_percentile_and_no_recommendation(small, report):
    found = report(small, "--objective", "10s")
    assert all(cell["latency"]["p50"] and cell["latency"]["p99"] is None for cell in found["cells"])
    assert found["recommendations"][0]["cell"] is None
    assert "needs 368 rollouts" in found["recommendations"][0]["notes"][0]


def test_a_density_that_an_open_loop_never_reached_is_doubted(tmp_path, report):
    folder = write_sweep(tmp_path / "run", 10, densities=[8], rate=10)
    trials = [
        json.loads(line) | {"throughput": 10} for line in (folder / "trials.jsonl").read_text().splitlines()
    ]
    (folder / "trials.jsonl").write_text("".join(json.dumps(each) + "\n" for each in trials))
    assert "not put to the test" in str(report(folder)["recommendations"][0]["notes"])


def test_a_comparison_tells_a_change_from_noise(tmp_path, report, lab):
    def run(name, **options):
        return write_sweep(tmp_path / name, 300, **{"densities": [8], "repeats": 5} | options)

    def verdicts(folder):
        return [each["verdict"] for each in report(folder, "--against", base)["comparison"]["differences"]]

    base = run("base")
    assert verdicts(run("same", seed=1)) == ["noise"] * 3
    assert verdicts(run("slow", seed=1, slowdown=2)) == ["worse"] * 3
    assert verdicts(run("once", repeats=1, slowdown=2)) == ["too few repeats"] * 2
    code, _, err = lab("report", run("other", densities=[3]), "--against", base)
    assert code == 2 and "no measured cell in common" in err


def test_a_sweep_that_was_killed_while_it_wrote_is_reported(tmp_path, report):
    folder = write_sweep(tmp_path / "run", 10, stop_after=4)
    with open(folder / "samples.csv", "a") as rows, open(folder / "trials.jsonl", "a") as trials:
        rows.write("4,cpu,contai")
        trials.write('{"trial":4,"ce')
    found = report(folder)
    assert (found["complete"], len(found["cells"])) == (False, 4)
    assert "unfinished" in found["warnings"][0]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("samples.csv", lambda text: text[:-20], "samples.csv, line 41: it has"),
        ("samples.csv", lambda text: text[:-2], "samples.csv, line 41: the status 'o'"),
        ("samples.csv", lambda text: "".join(text.splitlines(True)[:30]), "line 30: the file is truncated"),
        ("samples.csv", lambda text: "name,age\nx,3\n", "samples.csv, line 1: not the header"),
        ("samples.csv", lambda text: "", "samples.csv, line 1: not the header"),
        (
            "samples.csv",
            lambda text: text + text.splitlines(True)[1],
            "line 42: trials.jsonl has no such row",
        ),
        ("samples.csv", lambda text: text.replace(",0.000000,", ",0,nan,", 1), "line 2: queue is 'nan'"),
        ("samples.csv", lambda text: text.replace(",0.0", ","), "a spreadsheet changed the numbers"),
        (
            "trials.jsonl",
            lambda text: text.replace("\n", "\n{}\n", 1),
            "trials.jsonl, line 2: not the record",
        ),
        (
            "trials.jsonl",
            lambda text: text.replace("shared", "core", 1),
            "trials.jsonl, line 1: not the trial",
        ),
        ("manifest.json", lambda text: text[:60], "manifest.json is not valid JSON"),
        ("manifest.json", lambda text: text.replace('"version": 1', '"version": 2'), "from a newer rollbox"),
    ],
)
def test_a_damaged_file_is_named_with_its_line(small, lab, name, damage, message):
    (small / name).write_text(damage((small / name).read_text()))
    code, _, err = lab("report", small)
    assert code == 2 and message in err
    assert not (small / "report.html").exists()


def test_files_that_windows_has_saved_read_the_same(small, report):
    before = report(small)
    for name in ("samples.csv", "trials.jsonl", "manifest.json"):
        (small / name).write_text((small / name).read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert report(small) == before


def save_again(path, delimiter, encoding, key):
    """As a spreadsheet does: sorted, with its own decimal mark, a column added and an empty row."""
    header, *rows = csv.reader(path.read_text().splitlines())
    rows.sort(key=lambda row: [float(row[header.index(name)]) for name in key])
    if delimiter == ";":
        rows = [[field.replace(".", ",") for field in row] for row in rows]
    extra = ["note"] * (delimiter != ",")
    with open(path, "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([extra + row for row in (header, *rows)])
        file.write((delimiter * 16 + "\r\n") * len(extra))


@pytest.mark.parametrize("stop_after", [None, 3])
@pytest.mark.parametrize(
    "form",
    [(",", "utf-8", ["trial", "latency"]), (";", "utf-8-sig", ["latency"]), ("\t", "utf-16", ["group"])],
)
def test_samples_that_a_spreadsheet_has_saved_read_the_same_and_can_be_added_to(
    tmp_path, lab, form, stop_after
):
    folder = write_sweep(
        tmp_path / "run", 24, densities=[1, 2], repeats=2, group_size=4, stop_after=stop_after
    )
    before, path = lab("report", folder), folder / "samples.csv"
    save_again(path, *form)
    assert lab("report", folder) == before
    edited = path.read_bytes()
    samples.ready_for_more(folder, results.read_trials(folder, results.read_manifest(folder).plan), 4)
    assert path.read_text().startswith(results.HEADER + "0,cpu,container,shared,")
    assert (lab("report", folder), (folder / samples.EDITED).read_bytes()) == (before, edited)


@pytest.mark.slow
def test_the_page_loads_nothing_and_shows_text_as_text(tmp_path, lab):
    text = "<img src=x.png><script>document.title = 'run'</script>"
    options = {"policies": ["shared", "unpinned"], "group_size": 4, "command": text, "cause": text}
    folder = write_sweep(tmp_path / "run", 200, fail=lambda cell: 0.1 * (cell.density > 16), **options)
    shutil.copytree(folder, tmp_path / "<b>")
    assert lab("report", folder, "--objective", "140ms", "--against", tmp_path / "<b>")[0] == 0
    url = (folder / "report.html").as_uri()
    with open_page(url, tmp_path / "browser") as page:
        eventually(lambda: f"max_sandboxes = {16 + POOL}" in page.text("body > :last-child"), 60)
        assert text in page.text("dl") and text in page.text(".warning")
        assert page.evaluate("document.querySelectorAll('img, script').length") == 0
        assert page.evaluate("document.querySelectorAll('figure > svg').length") == 6
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")] == [url]
        assert not page.seen("Log.entryAdded")
