import pytest

from tests.support.http import CLIENT

CALL = """async ([url, key]) => {
    const headers = {"x-api-key": key, "content-type": "application/json"};
    const body = JSON.stringify({model: "chat", messages: [{role: "user", content: "Hi"}]});
    const response = await fetch(url, {method: "POST", headers, body}).catch(() => null);
    return response && [response.status, response.headers.has("x-request-id")];
}"""


@pytest.mark.slow
def test_only_a_listed_origins_page_can_call_the_api(start_router, rotate, stand_in, browser):
    listed, other = rotate(stand_in(), stand_in())
    url = start_router(origins=[listed.url.removesuffix("/v1")]).url + "/v1/chat/completions"
    with browser.new_page() as page:
        page.goto(listed.url + "/models")
        assert [page.evaluate(CALL, [url, key]) for key in ("good", "bad")] == [[200, True], [401, True]]
        page.goto(other.url + "/models")
        assert page.evaluate(CALL, [url, "good"]) is None
    assert listed.seen["requests"] + other.seen["requests"] == 1


def test_no_origin_is_allowed_by_default(router):
    headers = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    assert (
        "access-control-allow-origin"
        not in CLIENT.options(router.url + "/v1/messages", headers=headers).headers
    )
