"""Long lists of users, groups, members and keys."""

import html
import re

import pytest
from django.contrib.auth.models import Group

from fleetops.access.models import ApiKey, User
from tests.support.records import add_keys


@pytest.fixture(autouse=True)
def logged_in(client, admin):
    client.force_login(admin)


def names_in(page, table):
    found = re.search(f'<table[^>]* id="{table}">.*?</table>', page.text, re.DOTALL)
    return re.findall('<th scope="row"><[^>]+>([^<]+)', found[0]) if found else []


def pages_of(client, path, table, query=""):
    """Follows the links to the last page."""
    pages = [names_in(page := client.get(path + query), table)]
    while link := re.search(
        f'Pages of {table}">(?:(?!</nav>).)*href="([^"]+)" rel="next"', page.text, re.DOTALL
    ):
        pages.append(names_in(page := client.get(path + html.unescape(link[1])), table))
    return pages


def test_users_groups_and_members_are_each_listed_once_and_a_search_is_kept(client):
    names = [key.user.username for key in add_keys(120)]
    crew, *_ = all_groups = Group.objects.bulk_create(Group(name=f"crew{n:02}") for n in range(60))
    crew.user_set.set(User.objects.filter(username__in=names[:51]))
    assert pages_of(client, "/users/", "users") == [["admin", *names[:49]], names[49:99], names[99:]]
    assert pages_of(client, "/users/", "users", "?q=USER00") == [names[:50], names[50:100]]
    assert [*map(len, pages := pages_of(client, "/users/", "groups"))] == [50, 10]
    assert pages[0] + pages[1] == [each.name for each in all_groups]
    assert pages_of(client, "/groups/crew00/", "members") == [names[:50], names[50:51]]
    assert names[50] not in client.get("/groups/crew00/").text
    User.objects.filter(username="user0007").update(email="maria@example.org")
    for path, table in (("/users/", "users"), ("/groups/crew00/", "members")):
        assert pages_of(client, path, table, "?q=maria@") == [["user0007"]]


@pytest.mark.parametrize("path", ["/account/", "/users/admin/"])
def test_one_of_many_keys_is_found_and_revoked(client, admin, path):
    ids = [key.id for key in add_keys(60, admin)]
    first, second = pages_of(client, path, "keys")
    assert (len(first), sorted(first + second)) == (50, ids)
    ApiKey.objects.filter(id=ids[3]).update(label="nightly batch")
    assert (
        pages_of(client, path, "keys", "?q=nightly")
        == pages_of(client, path, "keys", f"?q={ids[3]}")
        == [[ids[3]]]
    )
    assert "No keys match." in client.post(f"{path}?q=nightly", {"revoke": ids[3]}, follow=True).text


@pytest.mark.parametrize("query", [{"page": "0"}, {"page": "9" * 30}, {"page": "x"}, {"q": "ad\0min"}])
def test_a_page_that_does_not_exist_shows_one_that_does(client, query):
    assert names_in(client.get("/users/", query), "users") == ["admin"]


@pytest.mark.parametrize("text", ["%", '"><script>'])
def test_a_search_is_only_text(client, text):
    page = client.get("/users/", {"q": text})
    assert "No users match." in page.text
    assert f'value="{html.escape(text)}"' in page.text
