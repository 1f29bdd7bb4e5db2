"""The admins' pages: users, groups, grants and the audit log."""

from functools import partial
from typing import Any

from django.contrib.auth.models import Group
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.views.decorators.http import require_safe

from fleetops.access import audit, grants, groups
from fleetops.access import users as user_admin
from fleetops.access.models import Event, User
from fleetops.access.permissions import author_of
from fleetops.accounts import forms
from fleetops.accounts.multi_form import FormResult, MultiForm
from fleetops.accounts.paging import Listing, listing
from fleetops.accounts.views.account import account_context, add_key_forms
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.record.signers import remove_with_keys
from fleetops.thread.views.write import form_view

EVENTS_PER_PAGE = 100


@form_view
def users(request: HttpRequest) -> HttpResponse:
    page, actor = MultiForm(request), author_of(request.user)

    def add_user(form: forms.UserForm) -> FormResult:
        data, name = form.cleaned_data, form.cleaned_data["name"]

        def add() -> str:
            password = user_admin.random_password()
            user_admin.add_user(name, password, admin=data["admin"], email=data["email"], by=actor)
            return password

        password = page.secret(add, partial(_is_password_of, name), "If their password is lost, reset it.")
        return FormResult(f"Added {name}. Copy their password now: it cannot be looked up later.", password)

    def add_group(form: forms.NameForm) -> FormResult:
        added = groups.add_group(actor, form.cleaned_data["name"])
        return FormResult(f"Added the group {added}.", redirect_to=reverse("group", args=[added.name]))

    def context() -> dict[str, Any]:
        names = Fleet.objects.names()
        everyone = User.objects.filter(removed=False).order_by("username")
        found = listing(request, everyone.prefetch_related("grants", "groups"), "username", "email")
        all_groups = Group.objects.order_by("name").prefetch_related("grants")
        found_groups = listing(request, all_groups, "name", parameter="groups_page")

        def with_grants(shown: Listing) -> list[tuple[grants.Grantee, list[str]]]:
            return [(each, sorted(grants.describe_grants(each.grants.all(), names))) for each in shown.page]

        return {
            "users": with_grants(found),
            "user_listing": found,
            "groups": with_grants(found_groups),
            "group_listing": found_groups,
        }

    page.form("user", forms.UserForm, add_user)
    page.form("group", forms.NameForm, add_group)
    return page.respond("accounts/users.html", context)


@form_view
def user(request: HttpRequest, name: str) -> HttpResponse:
    page, actor = MultiForm(request), author_of(request.user)
    owner = get_object_or_404(User, username=name, removed=False)

    def change(form: forms.ProfileForm) -> FormResult:
        message = user_admin.change_user(actor, owner, **form.cleaned_data)
        demoted_self = owner == actor and not owner.is_superuser
        return FormResult(message, redirect_to=reverse("account") if demoted_self else "")

    def reset(_: str) -> FormResult:
        if owner == actor:
            # A reset would end this session, so a double click would never show the new password.
            raise Refusal("Change your own password on your account page.")
        password = page.secret(
            partial(user_admin.reset_password, actor, owner),
            partial(_is_password_of, name),
            "If their password is lost, reset it again below.",
        )
        return FormResult(f"Copy the new password of {owner} now: it cannot be looked up later.", password)

    def disable(_: str) -> FormResult:
        user_admin.disable_user(actor, owner)
        return FormResult(f"Disabled {owner}. They are logged out, and their keys are revoked.")

    def enable(_: str) -> FormResult:
        user_admin.enable_user(actor, owner)
        return FormResult(f"Enabled {owner}. They can log in and create new keys.")

    def remove(_: str) -> FormResult:
        remove_with_keys(actor, owner)
        return FormResult(f"Removed {owner}. Their entries stay.", redirect_to=reverse("users"))

    def context() -> dict[str, Any]:
        owner.refresh_from_db()
        return account_context(request, owner) | {"may_revoke": True}

    initial = {"email": owner.email, "admin": owner.is_superuser}
    page.form("profile", partial(forms.ProfileForm, initial=initial), change)
    for action in (reset, disable, enable, remove):
        page.button(action.__name__, action)
    _add_grant_forms(page, owner)
    add_key_forms(page, owner)
    return page.respond("accounts/user.html", context)


@form_view
def group(request: HttpRequest, name: str) -> HttpResponse:
    page, actor, found = MultiForm(request), author_of(request.user), get_object_or_404(Group, name=name)

    def join(form: forms.MemberForm) -> FormResult:
        groups.set_membership(actor, found, member := form.cleaned_data["user"], member=True)
        return FormResult(f"{member} is now in the group.")

    def leave(member: str) -> FormResult:
        groups.set_membership(actor, found, user_admin.any_user_named(member), member=False)
        return FormResult(f"{member} is no longer in the group.")

    def remove(_: str) -> FormResult:
        groups.remove_group(actor, found)
        return FormResult(f"Removed the group {name}, and its grants.", redirect_to=reverse("users"))

    def context() -> dict[str, Any]:
        names = Fleet.objects.names()
        return {
            "group": found,
            "members": listing(
                request, User.objects.filter(groups=found).order_by("username"), "username", "email"
            ),
            "grants": [(each, names.get(each.fleet_id)) for each in grants.grants_of(found)],
            "may_revoke": True,
        }

    page.form("member", forms.MemberForm, join)
    page.button("leave", leave)
    page.button("remove", remove)
    _add_grant_forms(page, found)
    return page.respond("accounts/group.html", context)


@require_safe
def audit_log(request: HttpRequest) -> HttpResponse:
    if not (filters := forms.AuditFilterForm(request.GET)).is_valid():
        name, errors = next(iter(filters.errors.items()))
        return render(request, "400.html", {"error": f"{name}: {errors[0]}"}, status=400)
    query, names = filters.cleaned_data, Fleet.objects.names()
    found = audit.events(request.user, names, query["topic"], query["q"])
    rows = list((found.filter(id__lt=query["before"]) if query["before"] else found)[: EVENTS_PER_PAGE + 1])
    context = {
        "query": query,
        "topics": Event.Topic.values,
        "events": [(each, names.get(each.fleet_id)) for each in rows[:EVENTS_PER_PAGE]],
        "older": rows[-2].id if len(rows) > EVENTS_PER_PAGE else None,
    }
    return render(request, "accounts/audit.html", context)


def _is_password_of(name: str, password: str) -> bool:
    return User.objects.get(username=name).check_password(password)


def _add_grant_forms(page: MultiForm, grantee: grants.Grantee) -> None:
    actor = page.request.user

    def give(form: forms.GrantForm) -> FormResult:
        data = form.cleaned_data
        notes = grants.grant(actor, grantee, data["scope"], data["fleet"], data["expires"])
        return FormResult(
            f"{grantee} now has '{data['scope']}'{audit.describe_expiry(data['expires'])}.{notes}"
        )

    def revoke(number: str) -> FormResult:
        if not (grant := next((each for each in grants.grants_of(grantee) if str(each.id) == number), None)):
            raise Refusal("That grant has already been revoked.")
        grants.delete_grant(actor, grant)
        return FormResult(f"Revoked that grant of '{grant.scope}'.")

    page.form("grant", forms.GrantForm, give)
    page.button("withdraw", revoke)
