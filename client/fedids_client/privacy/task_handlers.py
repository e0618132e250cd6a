"""The handlers of a private run. Each reply is noisy and accounted for, or data-independent."""

import math
from functools import partial

import numpy as np

from fedids_base.errors import FedidsError
from fedids_client.dataset import redact_read_errors
from fedids_client.local_training import compute_prior_shift
from fedids_client.privacy import accounting
from fedids_client.privacy.accounting import PrivacyAccount, PrivacyLedger
from fedids_client.privacy.sampling import count_classes, sample_privately
from fedids_client.run_context import RunContext, TaskRequest
from fedids_client.task_handlers import TaskHandlers, build_reply
from fedids_common.features import Pipeline
from fedids_common.features.feature_groups import get_available_groups, get_feature_mask
from fedids_common.features.linear import Scaler
from fedids_common.model.scoring import count_predictions, make_counts_from_confusion
from fedids_common.plan import MIN_ROWS
from fedids_common.planning.survey import list_possible_classes
from fedids_common.planning.validation import validate_private_plan
from fedids_common.tensors import Array
from fedids_common.training.noise import NoiseConfig, sample_secure_normal
from fedids_common.training.training_task import TrainingTask
from fedids_flows.sampling import compute_keep_rates
from fedids_proto.v1 import federation_pb2 as pb

ROUND_BUDGET_FACTOR = 1.5  # a sampled site budgets for this multiple of its expected rounds


class PrivateTaskHandlers(TaskHandlers):
    reports_duration = False  # it depends on the exact row count

    def __init__(self, run: RunContext, ledger: PrivacyLedger, key: str, epsilon: float) -> None:
        super().__init__(run)
        validate_private_plan(plan := run.plan)
        self._ledger, account = ledger, ledger.account
        if not (account and account.key == key and account.can_resume(plan)):
            account = self._open_account(key, epsilon)
        self.account = account
        run.custom_sampler = partial(sample_privately, run.flow_source, plan, account.keep)
        if self.count_rows() < MIN_ROWS:
            cause = f"The site has too few flows to show above the noise of epsilon {epsilon:g}"
            raise FedidsError(cause, "raise --epsilon.")

    def count_rows(self) -> int:
        """Return the noisy count, which metrics use too because they also leave the site."""
        return sum(self.account.classes.values())

    def dispatch(self, request: TaskRequest) -> pb.Reply:
        validate_private_plan(request.plan)  # some settings change between the tasks of a run
        if (task_type := request.task.WhichOneof("body")) in ("profile", "sketch"):
            raise FedidsError(f"A site sends no {task_type} in a run with --epsilon.")
        return super().dispatch(request)

    def handle_survey(self, request: TaskRequest) -> pb.Reply:
        return pb.Reply(survey=pb.Survey(classes=self.account.classes), rows=self.count_rows())

    def handle_summarise(self, request: TaskRequest) -> pb.Reply:
        """Derive the scaler from the feature limits, which costs no privacy and little accuracy."""
        limits, row_count = Pipeline.from_plan(request.plan).limits, self.count_rows()
        if request.plan.found.any_columns:  # a log's columns depend on its sensor, not on a flow
            limits = limits * get_feature_mask(get_available_groups(self.context.dataset.training))
        summary = Scaler().encode_moments(limits / 4, row_count * (limits / 4) ** 2, row_count)
        return build_reply(row_count, summary=summary)

    def handle_evaluate(self, request: TaskRequest) -> pb.Reply:
        """Release one noisy confusion matrix, after the last round, and zeros otherwise."""
        plan, class_count = request.plan, len(request.plan.found.classes)
        if request.task.evaluate.after_round < plan.rounds or self.account.evaluated:
            return _build_confusion_reply(np.zeros((class_count, class_count), int))
        labels, probabilities = self.score_validation_set(request)
        confusion = count_predictions(labels, np.nan_to_num(probabilities))["confusion"]
        self.account.evaluated = True
        self._ledger.save()
        max_total = int(plan.max_rows * plan.holdout)
        return _build_confusion_reply(_add_noise(confusion, self.account.count_noise, max_total))

    def handle_compare(self, request: TaskRequest) -> pb.Reply:
        return _build_confusion_reply(np.zeros((2, 2), int))

    def prepare_training(self, request: TaskRequest) -> tuple[TrainingTask, int]:
        plan, account, row_count = request.plan, self.account, self.count_rows()
        examples, _ = self.context.get_examples(request)
        # With no budget left the sample rate is 0, so the run continues and nothing is released.
        noise = NoiseConfig(0, 0, account.steps)
        if account.rounds_left > 0:
            account.rounds_left -= 1
            self._ledger.save()
            noise = NoiseConfig(account.multiplier, account.sample_rate, account.steps)
        class_counts = np.array([account.classes.get(name, 0) for name in plan.found.classes])
        shift, rng = compute_prior_shift(plan, class_counts), np.random.default_rng()
        examples = examples.with_feature_dropout(rng)
        batch_size = min(plan.local.batch_size, row_count)
        rate = plan.get_learning_rate(request.task.train.round)
        training = TrainingTask(
            examples.x, examples.y, plan.local.epochs, batch_size, rate, rng, shift, noise=noise
        )
        return training, min(row_count, plan.max_rows)

    def _open_account(self, key: str, epsilon: float) -> PrivacyAccount:
        self._ledger.check_budget(epsilon)
        plan, local = self.context.plan, self.context.plan.local
        names, delta = list_possible_classes(plan), plan.privacy.delta
        count_noise = accounting.calibrate_count_noise(epsilon, delta)
        with redact_read_errors():
            exact_counts = count_classes(self.context.flow_source, plan)
        noisy_counts = _add_noise(np.array([exact_counts[name] for name in names]), count_noise)
        counts = dict(zip(names, noisy_counts.tolist(), strict=True))
        rates = compute_keep_rates(counts, plan.max_rows)
        expected = {name: int(counts[name] * rates[name] * (1 - plan.holdout)) for name in names}
        row_count = max(sum(expected.values()), 1)
        steps = local.epochs * math.ceil(min(row_count, plan.round_rows) / local.batch_size)
        rounds = math.ceil(plan.rounds * min(1, ROUND_BUDGET_FACTOR * plan.fraction))
        sample_rate = min(1, local.batch_size / row_count)
        noise = accounting.calibrate_training_noise(epsilon, delta, sample_rate, steps * rounds)
        account = PrivacyAccount(
            key=key,
            classes={name: count for name, count in expected.items() if count},
            keep=rates,
            count_noise=count_noise,
            multiplier=noise,
            sample_rate=sample_rate,
            steps=steps,
            rounds_left=rounds,
        )
        self._ledger.open_account(account, epsilon)
        return account


def _add_noise(counts: Array, stddev: float, max_total: float = math.inf) -> Array:
    """Add Gaussian noise to `counts`, of sensitivity 1, and zero those within 3 `stddev` of 0."""
    values = counts + stddev * sample_secure_normal(counts.size).reshape(counts.shape)
    values = np.where(values > 3 * stddev, values.round(), 0)
    return np.asarray(values * min(1, max_total / max(values.sum(), 1)), int)


def _build_confusion_reply(confusion: Array) -> pb.Reply:
    return build_reply(int(confusion.sum()), counts=make_counts_from_confusion(confusion))
