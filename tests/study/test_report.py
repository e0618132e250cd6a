import hashlib
import re
import shutil
import string
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import polars as pl
import pytest
from scipy import stats

from fedids_base.errors import FedidsError
from fedids_study.report import figures, write_report
from fedids_study.report.csv_export import render_csv_files
from fedids_study.report.findings import summarize_findings
from fedids_study.report.groups import RunGroup, RunGroups, run_t_tests
from fedids_study.report.latex import render_latex_table
from fedids_study.report.tables import ReportTable, TableCell, build_paper_tables
from fedids_study.result_store import ResultStore
from fedids_study.study import Study
from fedids_study.suites import SuiteSelection
from fedids_study.trial import Scenario, Trial
from support.studies import run_study

MARKUP, FORMULA = "<script>$\\x$", "=1+1"
GROUPING = {FORMULA: ["DDoS"], MARKUP: ["Recon"], "web-attack": ["XSS"]}
SELECTION = SuiteSelection(["paper"], ["exp3"], ["centralized"], (), [1, 2, 3], 2, GROUPING)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return ResultStore(tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module", autouse=True)
def study(table_path, store):
    study = run_study(table_path, SELECTION, store.directory)
    write_report(study, store)
    return study


@pytest.fixture
def page(store):
    return store.report_path.read_text()


def read_table(store, name):
    return pl.read_csv(store.directory / f"tables/{name}.csv")


def make_group(study, partition, alpha=None, **result_overrides):
    """Copy the first group of `study`, with another `partition` and other results."""
    group = RunGroups.from_results(study.trials, study.results)[0]
    trial = Trial.from_scenario(
        "paper", Scenario("exp3", partition, alpha=alpha), group.trial.method
    )
    return RunGroup(trial, {seeds: run | result_overrides for seeds, run in group.runs.items()})


def make_scored_group(study, partition, accuracies_by_split):
    group = make_group(study, partition)
    run = group.first_run
    group.runs = {
        (split_seed, seed): run | {"scores": run["scores"] | {"accuracy": accuracy}}
        for split_seed, accuracies in enumerate(accuracies_by_split)
        for seed, accuracy in enumerate(accuracies)
    }
    return group


def test_page_is_self_contained(page, store):
    assert {link[:1] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"#", "d"}
    assert page.count("data:image/png") == len(list(store.directory.glob("figures/*.png"))) == 4


def test_page_records_data_and_overrides(page, table_path):
    assert hashlib.sha256(table_path.read_bytes()).hexdigest() in page
    assert "so all flows are used" in page
    assert "--rounds 2" in page


def test_page_omits_tables_without_runs(page):
    assert re.findall(r"<h3>Table (\d)", page) == ["5", "6", "7", "8"]


def test_page_shows_measured_mean_with_published_mean(page, store):
    accuracies = read_table(store, "runs").filter(model="amino")["accuracy"]
    measured = f"{100 * accuracies.mean():.1f} ± {100 * accuracies.std():.1f}"
    assert f'{measured}<span class="published">92.9 ± 0.7</span>' in page


def test_t_test_matches_scipy(store):
    runs = read_table(store, "runs")
    raw, amino = (runs.filter(model=model)["accuracy"] for model in ("raw", "amino"))
    actual = read_table(store, "t_tests").select("t", "p", "published_t").row(0)
    assert actual == pytest.approx((*stats.ttest_rel(raw, amino), 18.355))


def test_figures_are_exported_as_svg(store):
    for png_path in store.directory.glob("figures/*.png"):
        assert ElementTree.parse(png_path.with_suffix(".svg")).find(".//{*}path") is not None


@pytest.mark.parametrize("plot", [figures._plot_convergence, figures._plot_label_skew])
def test_panels_share_y_axis(study, plot):
    groups = RunGroups(
        make_group(study, name, history=[{"round": 1, "accuracy": n / 1000}], sites=[[n] * 4] * 2)
        for name, n in (("iid", 100), ("dirichlet", 900))
    )
    left, right = plot(groups).axes
    assert left.get_ylim() == right.get_ylim()


def test_contradiction_is_stated_with_both_site_sizes(study):
    sites = {None: [[4, 6], [3000, 19]], 0.5: [[30, 2], [1900, 39]]}
    groups = RunGroups(make_group(study, "dirichlet", key, sites=sites[key]) for key in sites)
    note = "alpha 0.1 gives 10 to 3,019 rows, and alpha 0.5 gives 32 to 1,939 rows"
    findings = summarize_findings(groups)
    assert "of 1 configurations" in findings[0]
    assert "contradicts" in findings[1]
    assert note in findings[1]
    tables = [table for table in build_paper_tables(groups) if note in table.note]
    assert [table.number for table in tables] == [5, 7]
    for table in tables:
        assert [labels[-1] for labels, _ in table.rows] == ["non-IID", "non-IID, alpha 0.5"]


def test_contradiction_is_omitted_without_skew(page):
    assert "contradicts" not in page


@pytest.mark.parametrize(
    ("accuracies_by_split", "expected"),
    [
        ([[0.399, 0.399]], "39.9"),
        ([[0.2, 0.4]], "30.0 (20.0\N{EN DASH}40.0)"),
        ([[0.1, 0.3], [0.3, 0.5], [0.5, 0.7]], "40.0 ± 20.0"),
    ],
)
def test_skewed_runs_have_deviation_only_over_splits(study, accuracies_by_split, expected):
    groups = RunGroups([make_scored_group(study, "dirichlet", accuracies_by_split)])
    ((_, cells),) = build_paper_tables(groups)[0].rows
    assert cells[0].measured == expected


def test_runs_on_one_skewed_partition_are_not_tested(study):
    accuracies = {"iid": [[0.96, 0.961, 0.962]], "dirichlet": [[0.399] * 3]}
    (test,) = run_t_tests(RunGroups(make_scored_group(study, *item) for item in accuracies.items()))
    assert (test.difference, test.t, test.p) == (pytest.approx(0.562), None, None)


def test_splits_with_different_classes_are_aligned_by_name(study):
    group = make_group(study, "iid")
    run = group.first_run | {"per_class": {name: {"rows": 0} for name in "abc"}}
    first = {"classes": ["a", "c"], "confusion_matrix": [[2, 0], [0, 4]], "sites": [[1, 2]]}
    second = {"classes": ["a", "b", "c"], "sites": [[3, 4, 5]]}
    second["confusion_matrix"] = [[2, 0, 0], [6, 0, 0], [0, 0, 8]]
    group.runs = {(1, 1): run | first, (2, 1): run | second}
    classes, counts = group.compute_mean_confusion()
    assert (classes, counts.tolist()) == (["a", "c", "b"], [[2, 0, 0], [0, 6, 0], [3, 0, 0]])
    partitions = pl.read_csv(render_csv_files(RunGroups([group]))["partitions"].encode())
    assert partitions["class", "flows"].rows() == [("a", 1), ("c", 2), ("a", 3), ("b", 4), ("c", 5)]


def test_t_test_pairs_split_means(study):
    accuracies = {
        "iid": [[0.9, 1], [0.8, 0.9], [1, 1]],
        "dirichlet": [[0.4] * 2, [0.8] * 2, [0, 1]],
    }
    (test,) = run_t_tests(RunGroups(make_scored_group(study, *item) for item in accuracies.items()))
    expected = stats.ttest_rel([0.95, 0.85, 1], [0.4, 0.8, 0.5])
    assert (test.pairs, test.t, test.p) == pytest.approx((3, *expected))


def test_latex_table_has_measured_and_published_rows(store):
    accuracies = read_table(store, "runs").filter(model="amino")["accuracy"]
    text = (store.directory / "tables/paper-5.tex").read_text()
    assert f"amino & centralised & {100 * accuracies.mean():.1f} ±" in text
    assert r"\itshape published & \itshape 92.9 ± 0.7" in text


def test_class_names_are_escaped_in_latex(store):
    text = (store.directory / "tables/paper-6.tex").read_text()
    assert r"\textless{}script\textgreater{}\$\textbackslash{}x\$" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_tables_compile(store, tmp_path):
    labels = "[1]", "*", string.punctuation, "a\n\nb\x00", r"\input{missing}"
    rows = [((label,), [TableCell(label, label)]) for label in labels]
    tables = [path.read_text() for path in store.directory.glob("tables/*.tex")]
    tables.append(render_latex_table(ReportTable(None, "50% & _", ["[a]"], ["#"], rows, "}")))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text("\n".join([preamble, *tables, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_class_names_are_escaped_in_html(page):
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_class_names_are_escaped_in_csv(store):
    assert f"'{FORMULA}" in read_table(store, "per_class")["class"]


@pytest.mark.parametrize(
    ("accuracy", "close_count", "is_trivial"), [(0.97, 1, False), (0.25, 0, True)]
)
def test_findings_depend_on_accuracy(study, accuracy, close_count, is_trivial):
    results = {
        key: result | {"scores": result["scores"] | {"accuracy": accuracy}}
        for key, result in study.results.items()
    }
    text = " ".join(summarize_findings(RunGroups.from_results(study.trials, results)))
    assert f"{close_count} of 2 configurations are within 2 points" in text
    assert ("fails to learn" in text) == is_trivial


@pytest.mark.parametrize(
    ("seeds", "overwrite", "reused_count"), [([1, 2, 3, 4], False, 6), ([1], True, 2)]
)
def test_report_is_replaced_by_superset_or_with_overwrite(
    study, store, seeds, overwrite, reused_count
):
    new_study = Study(study.dataset, replace(SELECTION, seeds=seeds))
    new_study.resume(store, overwrite=overwrite)
    assert len(new_study.results) == reused_count


def test_replacing_report_with_fewer_runs_requires_overwrite(study, store):
    with pytest.raises(FedidsError, match=r"has 4 runs .*--overwrite"):
        Study(study.dataset, replace(SELECTION, seeds=[1])).resume(store)


def test_replacing_unrelated_report_requires_overwrite(study, tmp_path):
    (tmp_path / "report.html").write_text("not written by fedids")
    with pytest.raises(FedidsError, match="--overwrite"):
        Study(study.dataset, SELECTION).resume(ResultStore(tmp_path))
