"""The summary of the report, as sentences computed from the results."""

from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import fmean

from fedids_study import suites
from fedids_study.metrics import compute_mean
from fedids_study.report.groups import RunGroup, RunGroups
from fedids_study.report.tables import describe_site_sizes
from fedids_study.suites import DEFAULT, PAPER

ACCURACY_TOLERANCE = 0.02
_TOLERANCE_TEXT = f"{100 * ACCURACY_TOLERANCE:g} points"


def summarize_findings(groups: RunGroups) -> list[str]:
    """List the findings that `groups` support. A finding whose runs are missing is omitted."""
    summarizers = {
        "paper": _summarize_paper,
        "default": _summarize_default,
        "baselines": _summarize_baselines,
        "personalisation": _summarize_personalisation,
        "strategies": _summarize_strategies,
        "encodings": _summarize_encodings,
        "compression": _summarize_compression,
        "honest": _summarize_leakage,
        "captures": _summarize_captures,
        "robust": _summarize_attacks,
        "grid": _summarize_held_out_families,
    }
    findings = (summarize(groups.filter(suite=name)) for name, summarize in summarizers.items())
    return list(chain(*findings, _summarize_splits(groups), _summarize_repeats(groups)))


def _summarize_paper(groups: RunGroups) -> Iterator[str]:
    faithful = [group for group in groups if not group.trial.scenario.alpha]
    references = [(g, score[0]) for g in faithful if (score := g.get_published_score("accuracy"))]
    if references:
        close_count = sum(abs(g.accuracy - mean) <= ACCURACY_TOLERANCE for g, mean in references)
        group, mean = max(references, key=lambda pair: abs(pair[0].accuracy - pair[1]))
        yield (
            f"{close_count} of {len(references)} configurations are within {_TOLERANCE_TEXT} of "
            f"the paper's accuracy. The largest difference is in {group.scenario} on "
            f"{group.method} features: {group.accuracy:.1%} against the paper's {mean:.1%}."
        )
    if contradiction := describe_site_sizes(groups):
        yield contradiction
    if accuracies := [group.accuracy for group in groups if group.trial.scenario.alpha]:
        yield f"At alpha {suites.SITE_SIZE_ALPHA}, accuracy is {_format_range(accuracies, '.1%')}."
    centralised = groups.filter(partition="centralized")
    pairs = [
        (group, pooled)
        for group in groups.filter(partition="iid")
        for pooled in centralised.filter(experiment=group.experiment, method=group.method)
    ]
    if pairs:
        yield f"IID federated accuracy differs from centralised by {_format_differences(pairs)}."
    if trivial := [f"{g.scenario} {g.method} ({g.accuracy:.1%})" for g in groups if _is_trivial(g)]:
        yield (
            f"The paper's recipe fails to learn in {', '.join(trivial)}: its accuracy does not "
            f"exceed that of the majority class by more than {_TOLERANCE_TEXT}."
        )
    if pairs := [p for p in groups.find_pairs("amino", "raw") if not all(map(_is_trivial, p))]:
        yield f"Where the recipe learns, amino changes accuracy by {_format_differences(pairs)}."


def _summarize_default(groups: RunGroups) -> Iterator[str]:
    if pairs := groups.find_pairs(DEFAULT.name, PAPER.name):
        better_count = sum(default.accuracy > paper.accuracy for default, paper in pairs)
        yield (
            f"The default preset is more accurate than the paper's recipe in {better_count} of "
            f"{len(pairs)} settings; the difference is {_format_differences(pairs)}."
        )


def _summarize_baselines(groups: RunGroups) -> Iterator[str]:
    four_class = groups.filter(experiment="exp3")
    for default, trees in four_class.find_pairs(DEFAULT.name, suites.POOLED_TREES.name):
        yield (
            f"On four classes at {default.trial.partition_config.clients} non-IID sites, the "
            f"default preset has {default.accuracy:.1%} accuracy and "
            f"{default.compute_mean('macro_f1'):.1%} macro-F1. Pooled trees have "
            f"{trees.accuracy:.1%} and {trees.compute_mean('macro_f1'):.1%}."
        )
    if pairs := groups.find_pairs(DEFAULT.name, suites.LOCAL_ONLY.name):
        yield f"Federated accuracy differs from local-only by {_format_differences(pairs)}."
    gains = [
        federated.site_scores[site] - score
        for federated, alone in pairs
        for site, score in alone.site_scores.items()
        if site in federated.site_scores
    ]
    if gains:
        yield (
            f"On their own test flows, {sum(gain > 0 for gain in gains)} of {len(gains)} sites "
            f"score higher federated than alone, and {sum(gain < 0 for gain in gains)} lower."
        )


def _summarize_personalisation(groups: RunGroups) -> Iterator[str]:
    for scenario in groups.list_distinct("scenario"):
        means = {
            g.method: fmean(g.get_scores("worst_site")) for g in groups.filter(scenario=scenario)
        }
        scores = ", ".join(f"{method} {mean:.1%}" for method, mean in means.items())
        yield f"In {scenario}, the worst site's balanced accuracy is: {scores}."


def _summarize_strategies(groups: RunGroups) -> Iterator[str]:
    paper_groups = RunGroups(group for group in groups if not group.trial.method.preset)
    for scenario in paper_groups.list_distinct("scenario"):
        best = max(paper_groups.filter(scenario=scenario), key=lambda group: group.accuracy)
        yield (
            f"In {scenario}, the best strategy for the paper's recipe is "
            f"{best.trial.plan.aggregation.strategy}, with {best.accuracy:.1%} accuracy."
        )


def _summarize_encodings(groups: RunGroups) -> Iterator[str]:
    encodings = "amino", "pca", "autoencoder"
    if scores := [f"{g.method} {g.accuracy:.1%}" for g in groups if g.method in encodings]:
        yield f"The accuracies of the ten-value encodings are: {', '.join(scores)}."


def _summarize_compression(groups: RunGroups) -> Iterator[str]:
    for compression in suites.COMPRESSIONS:
        if pairs := groups.find_pairs(compression, suites.UNCOMPRESSED.name):
            ratios = [full.upload_bytes_per_site / g.upload_bytes_per_site for g, full in pairs]
            yield (
                f"With {compression} updates, a site sends {_format_range(ratios, '.1f')} times "
                f"fewer bytes, and accuracy changes by {_format_differences(pairs)}."
            )


def _summarize_leakage(groups: RunGroups) -> Iterator[str]:
    random_split = groups.filter(scenario="random split")
    for paper, ablated in random_split.find_pairs(PAPER.name, suites.PAPER_WITHOUT_ADDRESSES.name):
        yield (
            f"The paper's recipe has {paper.accuracy:.1%} accuracy with addresses and "
            f"{ablated.accuracy:.1%} without them."
        )
    time_split = groups.filter(scenario="split by time")
    for default, paper in time_split.find_pairs(DEFAULT.name, PAPER.name):
        yield (
            f"On the latest flows, the default preset has {default.accuracy:.1%} accuracy and the "
            f"paper's recipe has {paper.accuracy:.1%}."
        )


def _summarize_captures(groups: RunGroups) -> Iterator[str]:
    groups = groups.filter(method=DEFAULT.name)
    recalls = [mean for g in groups if (mean := g.compute_mean("attacks_found")) is not None]
    fprs = [mean for g in groups if (mean := g.compute_mean("benign_flagged")) is not None]
    if recalls:
        yield (
            f"In a held-out capture, the default preset's classifier detects "
            f"{_format_range(recalls, '.0%')} of the attack flows"
            + (f", and flags {_format_range(fprs, '.0%')} of the benign flows." if fprs else ".")
        )


def _summarize_attacks(groups: RunGroups) -> Iterator[str]:
    methods = (group.method for group in groups if group.trial.scenario.attack)
    minimums = {name: min(g.accuracy for g in groups.filter(method=name)) for name in methods}
    if minimums and (control := groups.find(method="fedavg", scenario="no attack")):
        scores = ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in minimums.items())
        yield (
            f"Without attackers, fedavg has {control.accuracy:.1%} accuracy. The lowest accuracy "
            f"of each strategy is: {scores}."
        )


def _summarize_held_out_families(groups: RunGroups) -> Iterator[str]:
    held_out = RunGroups(group for group in groups if group.trial.scenario.held_out_family)
    for method in held_out.list_distinct("method"):
        folds = held_out.filter(method=method)
        recalls = {g.trial.scenario.held_out: fmean(g.get_scores("attacks_found")) for g in folds}
        listed = ", ".join(f"{family} {recall:.1%}" for family, recall in recalls.items())
        fpr = compute_mean([group.compute_mean("benign_flagged") for group in folds]) or 0
        yield (
            f"With {method}, the mean recall on a held-out family is {fmean(recalls.values()):.1%} "
            f"({listed}), and {fpr:.1%} of benign flows are flagged."
        )


def _summarize_splits(groups: RunGroups) -> Iterator[str]:
    if any(group.has_one_skewed_partition for group in groups):
        yield (
            "The runs of each non-IID setting share one partition, so they have a range in place "
            "of a standard deviation, and no t-test. To measure the variation between partitions, "
            "repeat --split-seed, or pass split_seeds."
        )


def _summarize_repeats(groups: RunGroups) -> Iterator[str]:
    if group := next((g for g in groups if not g.trial.scenario.held_out), None):
        lookup = group.compute_mean("lookup")
        prefix = "" if group.suite == "grid" else f"In {group.scenario}, "
        yield (
            f"{prefix}{group.first_run['repeats']:.0%} of the test flows repeat a training flow"
            + (f", and a lookup table on port and state scores {lookup:.1%}" if lookup else "")
            + ". A high score on a random split shows that a federation learns, not that its "
            "model detects new malware."
        )


def _is_trivial(group: RunGroup) -> bool:
    return group.accuracy <= fmean(group.get_scores("majority")) + ACCURACY_TOLERANCE


def _format_differences(pairs: Sequence[tuple[RunGroup, RunGroup]]) -> str:
    differences = [100 * (left.accuracy - right.accuracy) for left, right in pairs]
    return f"{_format_range(differences, '+.1f')} points"


def _format_range(values: Sequence[float], spec: str) -> str:
    return " to ".join(dict.fromkeys(format(bound, spec) for bound in (min(values), max(values))))
