"""Runs again, on a real PostgreSQL, the tests of what depends on the database."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Locks, triggers, constraints, sums, ordering, search, and text that only one database refuses.
STORAGE_TESTS = """
    record/test_log.py record/test_signers.py storage access cli/test_access_commands.py cli/test_import.py
    thread/test_api.py thread/test_feeds.py thread/test_privacy.py thread/test_views.py thread/test_writing.py
    thread/test_search.py thread/test_routine.py thread/test_cold_starts.py sizing/test_cold_starts.py
    cli/test_imports.py sizing/test_withdrawing.py sizing/test_upgrading.py
    dashboards/test_charts.py dashboards/test_exposition.py dashboards/test_pages.py
    dashboards/test_totals.py dashboards/test_events.py fleets/test_exactly_once.py
    fleets/test_callers.py fleets/test_rollups.py fleets/test_samples.py fleets/test_decisions.py
    fleets/test_removal.py
    fleets/test_catalogue.py fleets/test_notes.py fleets/test_disclosure.py fleets/test_turns.py
    fleets/test_timeline.py fleets/test_cancellations.py
    accounts/test_submissions.py
"""


def test_the_tests_of_storage_pass(postgresql):
    paths = [HERE / path for path in STORAGE_TESTS.split()]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not any_database", *paths],
        env=os.environ | {"FLEETOPS_TEST_DATABASE_URL": postgresql.url},
        cwd=HERE.parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
