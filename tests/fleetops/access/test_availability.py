from django.db import OperationalError
from django.http import HttpResponse

from fleetops.access import availability


def test_a_form_gets_its_text_back_while_the_database_is_unreachable(client, admin, fleet, monkeypatch):
    def fail(*_, **__):
        raise OperationalError("The database has gone.")

    client.force_login(admin)
    client.raise_request_exception = False
    monkeypatch.setattr("django.db.backends.utils.CursorWrapper.execute", fail)
    response = client.post("/fleets/chat/decide/", {"why": "An hour's <thought>"})
    monkeypatch.undo()
    assert (response.status_code, response["Retry-After"], len(response["X-Request-Id"])) == (503, "5", 32)
    assert "An hour&#x27;s &lt;thought&gt;" in response.text


def test_pages_over_the_concurrency_limit_get_a_503_and_health_checks_do_not(db, rf, monkeypatch):
    monkeypatch.setattr(availability, "MAX_CONCURRENT_PAGES", 1)
    monkeypatch.setattr(availability, "MAX_WAIT_S", 0)
    meanwhile = []

    def view(request):
        if request.path == "/first":
            meanwhile.extend(middleware(rf.get(path)).status_code for path in ("/second", "/healthz"))
        return HttpResponse()

    middleware = availability.ConcurrencyLimitMiddleware(view)
    assert [middleware(rf.get(path)).status_code for path in ("/first", "/third")] == [200, 200]
    assert meanwhile == [503, 200]
