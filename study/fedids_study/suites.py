"""The suites of trials: the paper's experiments, and further comparisons."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from fedids_base.errors import FedidsError, get_choice
from fedids_study.trial import (
    ATTACKER_COUNT,
    ATTACKS,
    EXPERIMENTS,
    PARTITIONS,
    Method,
    Scenario,
    Trial,
)

SEEDS = (42, 123, 456, 789, 1024)
MAX_CAPTURES = 24
SITE_SIZE_ALPHA = 0.5  # gives exp2 and exp3 about the site sizes that the paper states


@dataclass(frozen=True)
class Suite:
    title: str
    description: str
    scenarios: Sequence[Scenario]
    methods: Sequence[Method]
    seeds: Sequence[int] = SEEDS[:3]


def make_paper_method(features: str) -> Method:
    """Use the paper's preset with `features`; `raw` keeps the preset's own feature set."""
    return Method(features, None, {} if features == "raw" else {"features": features})


DEFAULT = Method("default preset")
PAPER = Method("paper's recipe", None)
PAPER_WITHOUT_ADDRESSES = Method("paper's recipe, no addresses", None, view="no-addresses")
POOLED_TREES = Method("pooled trees", algorithm="trees")
LOCAL_ONLY = Method("each site alone", algorithm="alone")
UNCOMPRESSED = Method("uncompressed")
COMPRESSIONS = ("8-bit", "top-k")

_ALL_SCENARIOS = [Scenario(*pair) for pair in product(EXPERIMENTS, PARTITIONS)]
_NON_IID = [Scenario(experiment, "dirichlet") for experiment in EXPERIMENTS]
_EXP1_IID = Scenario("exp1", "iid")
_NO_ATTACK = Scenario("exp2", "iid", "no attack", overrides={"fraction": 1, "rounds": 15})
_STRATEGIES = ("fedavg", "fedprox", "scaffold", "fednova", "fedavgm", "fedadam")

SUITES = {
    "paper": Suite(
        "The paper's experiments",
        "Each of the three experiments runs centralised, IID and non-IID, on raw and on amino "
        f"features. exp2 and exp3 also run at alpha {SITE_SIZE_ALPHA}, for the paper's site sizes.",
        [*_ALL_SCENARIOS, *(replace(scenario, alpha=SITE_SIZE_ALPHA) for scenario in _NON_IID[1:])],
        [make_paper_method("raw"), make_paper_method("amino")],
        SEEDS,
    ),
    "default": Suite(
        "The default preset and the paper's recipe",
        "Both use the experiment's task, sites, partition and sampling fraction. Each uses its own "
        "features, network and number of rounds.",
        _ALL_SCENARIOS,
        [PAPER, DEFAULT],
        SEEDS,
    ),
    "baselines": Suite(
        "Baselines",
        "All methods use the default preset's features. For each site alone, every site's model is "
        "scored on the common test set and the scores are averaged. Pooled trees are trained on "
        "all flows. In the federated forest, each site trains trees in proportion to its rows.",
        _NON_IID,
        [DEFAULT, LOCAL_ONLY, Method("federated forest", algorithm="forest"), POOLED_TREES],
        SEEDS,
    ),
    "personalisation": Suite(
        "Personalisation",
        "Every site trains in every round of textbook FedAvg, and is scored with its own "
        "model. FedPer keeps the output layer at the site, FedBN keeps the BatchNorm layers, and "
        "fine-tuning adapts FedAvg's last model.",
        [replace(s, overrides={"fraction": 1, "rounds": 20}) for s in _NON_IID[::2]],
        [
            Method("FedAvg", "fedavg"),
            Method("FedPer", "fedavg", {"local_parameters": ["output.*"]}),
            Method("Ditto", "fedavg", {"strategy": "ditto"}),
            Method("fine-tuning", "fedavg", algorithm="fine-tuned"),
            Method("FedAvg with BatchNorm", "fedavg", {"network": "mlp"}),
            Method("FedBN", "fedavg", {"network": "mlp", "local_parameters": ["*norm*"]}),
            replace(LOCAL_ONLY, preset="fedavg"),
        ],
    ),
    "encodings": Suite(
        "Feature sets and encodings",
        "All runs use the paper's recipe. PCA is fitted from the sites' statistics, and the "
        "autoencoder on the pooled training flows. Like amino, both output up to ten values.",
        [_EXP1_IID],
        [
            *map(make_paper_method, ("raw", "amino", "pca")),
            Method("autoencoder", None, view="autoencoder"),
            *map(make_paper_method, ("paper-code", "amino:paper-code", "amino-ascii")),
        ],
    ),
    "strategies": Suite(
        "Strategies under heavy label skew",
        "Each strategy runs untuned, with the paper's recipe and with the default preset.",
        _NON_IID[1:],
        [
            Method(f"{method.name}, {strategy}", method.preset, {"strategy": strategy})
            for method, strategy in product((PAPER, DEFAULT), _STRATEGIES)
        ],
    ),
    "optimisers": Suite(
        "Local optimisers",
        "All runs use the default preset. Those without SGD use the paper's learning rate, 0.001.",
        _NON_IID[2:],
        [
            Method("SGD"),
            *(
                Method(name, overrides={"optimiser": name, "learning_rate": 0.001, "momentum": 0})
                for name in ("Adam", "NAdam", "RMSprop", "AdaBoB")
            ),
        ],
    ),
    "compression": Suite(
        "Update compression",
        "With the default preset, sites send each update uncompressed, quantised to 8 bits, or as "
        "its largest 10% of values. The upload counts all that a site sends from round 1 on.",
        [_EXP1_IID, *_NON_IID[2:]],
        [UNCOMPRESSED, *(Method(name, overrides={"compression": name}) for name in COMPRESSIONS)],
    ),
    "honest": Suite(
        "Leakage through addresses and time",
        "The exp1 IID federation is tested on a random 20% of the flows, and on the latest 20%. "
        "Without addresses, the paper's features are the ports and the inter-arrival time.",
        [
            replace(_EXP1_IID, title="random split"),
            replace(_EXP1_IID, title="split by time", split_by_time=True),
        ],
        [PAPER, PAPER_WITHOUT_ADDRESSES, DEFAULT, POOLED_TREES],
    ),
    "captures": Suite(
        "Leave one capture out",
        "The exp1 IID federation is tested on all flows of one file, and trained on the others.",
        [replace(_EXP1_IID, held_out_capture="")],  # replaced by one scenario for each capture
        [PAPER, DEFAULT, POOLED_TREES],
        SEEDS[:1],
    ),
    "robust": Suite(
        "Poisoning attacks",
        f"The default preset runs without its guards on 20 IID sites, {ATTACKER_COUNT} of which "
        "attack. They flip their labels, or scale their update by -10, or flip their labels, "
        "scale their update to the norm limit and claim the maximum row count.",
        [
            _NO_ATTACK,
            *(replace(_NO_ATTACK, title=attack, attack=attack) for attack in ATTACKS),
        ],
        [
            Method(strategy, overrides={"strategy": strategy, "guards": False})
            for strategy in ("fedavg", "fedavgm", "median", "trimmed-mean", "multi-krum")
        ],
        SEEDS[:2],
    ),
}


@dataclass(frozen=True)
class SuiteSelection:
    """Filters and overrides for the suites. An empty filter selects everything."""

    suites: Sequence[str] = ()
    experiments: Sequence[str] = ()
    partitions: Sequence[str] = ()
    features: Sequence[str] = ()  # replaces raw and amino in the paper suite
    seeds: Sequence[int] = ()
    rounds: int | None = None
    grouping: Mapping[str, Sequence[str]] | None = None
    split_seeds: Sequence[int] = ()
    suites_by_name = SUITES

    def __post_init__(self) -> None:
        for kind, names, choices in (
            ("suite", self.suites, SUITES),
            ("experiment", self.experiments, EXPERIMENTS),
            ("partition", self.partitions, PARTITIONS),
        ):
            for name in names:
                get_choice(kind, name, dict.fromkeys(choices))
        if self.rounds is not None and self.rounds < 1:
            raise FedidsError(f"--rounds must be at least 1, got {self.rounds}.")
        if not self.list_trials():
            filters = ", ".join([*self.suites, *self.experiments, *self.partitions])
            raise FedidsError(f"No run matches all the filters ({filters}); remove one of them.")

    def list_trials(self, captures: Sequence[str] = ()) -> list[Trial]:
        names = [name for name in SUITES if name in (self.suites or SUITES)]
        trials = [trial for name in names for trial in self._iter_trials(name, captures)]
        split_seeds = dict.fromkeys(self.split_seeds) or [None]
        return [trial.with_split_seed(seed) for seed in split_seeds for trial in trials]

    def _iter_trials(self, suite_name: str, captures: Sequence[str]) -> Iterator[Trial]:
        suite = SUITES[suite_name]
        scenarios, methods = suite.scenarios, suite.methods
        if suite_name == "paper" and self.features:
            methods = [make_paper_method(features) for features in dict.fromkeys(self.features)]
        if suite_name == "captures" and captures:
            names = captures[:MAX_CAPTURES]
            scenarios = [replace(_EXP1_IID, title=name, held_out_capture=name) for name in names]
        seeds = list(dict.fromkeys(self.seeds or suite.seeds))
        for scenario, method in product(scenarios, methods):
            if scenario.experiment not in (self.experiments or EXPERIMENTS):
                continue
            if scenario.partition not in (self.partitions or PARTITIONS):
                continue
            for seed in seeds[:1] if method.algorithm == "trees" else seeds:  # trees ignore seeds
                overrides = {"seed": seed, "rounds": self.rounds, "grouping": self.grouping}
                yield Trial.from_scenario(suite_name, scenario, method, **overrides)
