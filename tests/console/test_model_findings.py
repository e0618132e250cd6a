from fedids_detection.cases.model_report import build_model_report


def test_sensor_page_lists_the_findings_that_only_a_model_raised(session, store):
    assert not build_model_report(store)["model_only_findings"]
    with store.transaction() as db:
        db.execute("UPDATE findings SET signal = 29, reason = 'It called <home>.'")
        db.execute(
            """UPDATE metadata SET value = json_set(CAST(value AS TEXT), '$.model', 1)
            WHERE key = 'health'"""
        )
    page = session.get("/sensor").text
    assert "It called &lt;home&gt;." in page
    assert "alerts per device-day here" in page
