"""The handlers that compute a site's reply to each type of task."""

import numpy as np

from fedids_base.errors import FedidsError
from fedids_base.seeds import create_rng
from fedids_client.local_training import build_training_task, train_locally
from fedids_client.run_context import RunContext, TaskRequest
from fedids_common.features import Pipeline
from fedids_common.features.trees import BoostedTrees
from fedids_common.model.acceptance import predict_alerts
from fedids_common.model.file import Model
from fedids_common.model.personalisation import replace_tensors
from fedids_common.model.scoring import count_predictions
from fedids_common.plan import MIN_ROWS, get_class_names
from fedids_common.planning.survey import build_survey
from fedids_common.statistics.moments import Moments
from fedids_common.statistics.sketch import compute_sketch
from fedids_common.tensors import Array, Tensors, compute_softmax
from fedids_common.training.examples import Examples
from fedids_common.training.training_task import TrainingTask
from fedids_common.wire.tensors import serialize_groups
from fedids_proto.v1 import federation_pb2 as pb


class TaskHandlers:
    """The handlers of one run. `handle_X` serves the field `X` of `Task.body`."""

    reports_duration = True

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def count_rows(self) -> int:
        return len(self.context.dataset.training)

    def dispatch(self, request: TaskRequest) -> pb.Reply:
        task_type = request.task.WhichOneof("body")
        if not (handler := getattr(self, f"handle_{task_type}", None)):
            raise ValueError(f"there is no handler for the task body {task_type}")
        reply: pb.Reply = handler(request)
        return reply

    def handle_survey(self, request: TaskRequest) -> pb.Reply:
        survey = build_survey(self.context.dataset.training, request.plan)
        survey.declared_clean = self.context.flow_source.declared_clean
        survey.has_conversations = self.context.flow_source.conversations is not None
        return pb.Reply(survey=survey, rows=_require_min_rows(self.count_rows()))

    def handle_summarise(self, request: TaskRequest) -> pb.Reply:
        _, plan, groups = request
        pipeline = Pipeline.from_plan(plan, groups)
        examples = Examples.from_flows(self.context.dataset.training, plan, pipeline)
        row_count, class_count = _require_min_rows(len(examples)), len(plan.found.classes)
        if isinstance(pipeline.next_stage, BoostedTrees):
            trees = BoostedTrees.from_state(groups["growing"], pipeline.limits, class_count)
            return build_reply(row_count, summary=trees.summarize(examples.x, examples.y))
        return build_reply(row_count, summary=pipeline.next_stage.summarize(examples.x))

    def handle_profile(self, request: TaskRequest) -> pb.Reply:
        training, _ = self.context.get_examples(request)
        x = training.x[training.y == request.task.profile.class_index]
        row_count = len(x) if len(x) >= MIN_ROWS else 0
        return build_reply(row_count, summary=Moments().summarize(x[:row_count]))

    def handle_sketch(self, request: TaskRequest) -> pb.Reply:
        training, _ = self.context.get_examples(request)
        rng = create_rng(request.plan.seed, "sketch", self.context.site_name)
        return build_reply(0, sketch=compute_sketch(training.x, training.y > 0, rng))

    def handle_train(self, request: TaskRequest) -> pb.Reply:
        trainer = self.context.get_trainer(request)
        training, row_count = self.prepare_training(request)
        groups, loss = train_locally(self.context, request, trainer, training, row_count)
        return pb.Reply(groups=serialize_groups(groups), rows=row_count, loss=loss)

    def handle_evaluate(self, request: TaskRequest) -> pb.Reply:
        labels, probabilities = self.score_validation_set(request)
        return build_reply(len(labels), counts=count_predictions(labels, probabilities))

    def handle_compare(self, request: TaskRequest) -> pb.Reply:
        """Count a model's predictions. An attack that alerts is correct, whatever its top class."""
        flows, classes = self.context.dataset.validation, request.plan.found.classes
        names = get_class_names(flows, request.plan)
        is_known = names.is_in(classes).fill_null(False)
        labels = np.array([classes.index(name) for name in names.filter(is_known)], np.int64)
        model = Model.from_bytes(request.task.compare.model_file)
        model = self.context.state_store.personalise_model(model, self.context.site_name) or model
        predicted = np.maximum(labels, 1) * predict_alerts(model, flows.filter(is_known))
        counts = count_predictions(labels, np.eye(len(classes))[predicted])
        return build_reply(len(labels), counts=counts)

    def prepare_training(self, request: TaskRequest) -> tuple[TrainingTask, int]:
        """Return the round's training task and the row count (n_k) to report."""
        examples, _ = self.context.get_examples(request)
        row_count = _require_min_rows(len(examples))
        return build_training_task(request, examples, self.context.site_name), row_count

    def score_validation_set(self, request: TaskRequest) -> tuple[Array, Array]:
        """Return the validation set's labels and its probabilities under the site's model."""
        model_spec = self.context.get_trainer(request).model_spec
        _, validation = self.context.get_examples(request)
        personal = self.context.state_store.load_personal_tensors(request.task.run)
        weights = model_spec.from_groups(replace_tensors(request.groups, personal))
        logits = model_spec.compute_logits(weights, validation.x)
        return validation.y, compute_softmax(logits)


def build_reply(row_count: int, **groups: Tensors) -> pb.Reply:
    return pb.Reply(groups=serialize_groups(groups), rows=row_count)


def _require_min_rows(row_count: int) -> int:
    if row_count < MIN_ROWS:  # the server reads the message, so it omits the count
        raise FedidsError(f"The site has under {MIN_ROWS} usable labelled flows.")
    return row_count
