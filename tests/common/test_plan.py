import pytest

from fedids_base.errors import FedidsError
from fedids_common.plan import Plan, migrate_v1_plan
from fedids_common.planning.presets import make_plan

PLAN = make_plan(epochs=2, strategy="scaffold", rounds=7)


def test_flat_names_set_nested_fields():
    assert (PLAN.local.epochs, PLAN.aggregation.strategy, PLAN.rounds) == (2, "scaffold", 7)


def test_plan_round_trips_through_flat_dict_and_json():
    assert Plan().with_overrides(**PLAN.to_flat_dict()) == PLAN
    assert Plan.model_validate_json(PLAN.model_dump_json()) == PLAN


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"epochs": 0}, "0 is not a valid epochs"), ({"local": {}}, "no setting local")],
)
def test_validation_error_uses_flat_name(overrides, message):
    with pytest.raises(FedidsError, match=message):
        make_plan(**overrides)


def test_v1_plan_with_zero_rounds_has_no_classifier():
    plan = Plan.model_validate(migrate_v1_plan({"rounds": 0, "epochs": 3}))
    assert (plan.found.classifier, plan.rounds_to_train, plan.local.epochs) == (False, 0, 3)
