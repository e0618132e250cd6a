from fedids_study.report.groups import RunGroups
from fedids_study.report.tables import build_site_table, build_worst_site_table
from fedids_study.suites import SuiteSelection
from support.studies import run_study


def test_personalisation_suite_sets_each_site_beside_its_score_alone(log_path, tmp_path):
    selection = SuiteSelection(["personalisation"], ["exp1"], seeds=[1], rounds=1)
    study = run_study(log_path, selection, tmp_path)
    groups = RunGroups.from_results(study.trials, study.results)
    sites, worst = build_site_table(groups), build_worst_site_table("", groups)
    assert {"FedAvg", "FedPer", "FedBN", "Ditto", "fine-tuning", "each site alone"} < {
        *sites.headings
    }
    row_counts, *columns = zip(*(cells for _, cells in sites.rows), strict=True)
    assert sum(int(cell.measured) for cell in row_counts) == 80
    minimums = [min(float(cell.measured) for cell in column) for column in columns]
    assert [float(cells[0].measured) for _, cells in worst.rows] == minimums
