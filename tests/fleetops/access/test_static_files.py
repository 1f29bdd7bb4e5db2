import pytest


@pytest.fixture
def sheet(settings, tmp_path):
    settings.STATICFILES_DIRS = [tmp_path]
    (sheet := tmp_path / "sheet.css").write_text("p { margin: 0 }")
    return sheet


@pytest.mark.parametrize("upgraded", ["p {}", "p { margin: 0; padding: 0 }"])
def test_a_file_that_an_upgrade_replaces_is_served_whole_before_the_reload(client, db, sheet, upgraded):
    assert b"".join(client.get("/static/sheet.css")) == sheet.read_bytes()
    sheet.write_text(upgraded)
    response = client.get("/static/sheet.css")
    assert (b"".join(response), response["Content-Length"]) == (upgraded.encode(), str(len(upgraded)))


def test_a_file_that_an_upgrade_removes_is_not_found(client, db, sheet):
    assert b"".join(client.get("/static/sheet.css")) == sheet.read_bytes()
    sheet.unlink()
    assert client.get("/static/sheet.css").status_code == 404
