import secrets

from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.utils import timezone

from fleetops.access.models import User
from fleetops.errors import Refusal


def random_password() -> str:
    return "-".join(secrets.token_hex(3) for _ in range(4))


def add_user(
    name: str, password: str | None, *, admin: bool = False, responsible: User | None = None
) -> User:
    """With no password, the user cannot log in until given one. `responsible` makes the user an agent."""
    if responsible and responsible.responsible:
        raise Refusal(f"{responsible} is an agent too. Name the person who answers for {name}.")
    if User.objects.filter(username=name, is_active=False).exists():
        raise Refusal(f"{name} was removed, and the record may still name them. Choose another name.")
    user = User(username=name, is_superuser=admin, responsible=responsible)
    user.set_password(password)
    try:
        user.full_clean()
        if password is not None:
            validate_password(password)
    except ValidationError as error:
        raise Refusal(f"Cannot add the user {name!r}. {' '.join(error.messages)}") from None
    user.save()
    return user


def remove_user(user: User) -> None:
    """The row stays, so that nobody else can take a name that the record holds."""
    if agent := user.agents.filter(is_active=True).first():
        raise Refusal(f"{user} answers for the agent {agent}. Remove the agent first.")
    if not User.objects.filter(is_superuser=True, is_active=True).exclude(id=user.id).exists():
        raise Refusal(f"{user} is the only admin. Add another first, with `user add --admin`.")
    user.is_active = False
    user.set_unusable_password()
    user.save()
    user.grants.all().delete()
    user.keys.filter(revoked_at=None).update(revoked_at=timezone.now())


def user_named(name: str) -> User:
    try:
        return User.objects.get(username=name, is_active=True)
    except User.DoesNotExist:
        raise Refusal(f"There is no user {name!r}. See `user list`, or add them with `user add`.") from None


def only_admin() -> User:
    admins = list(User.objects.filter(is_superuser=True, is_active=True)[:2])
    if len(admins) != 1:
        raise Refusal(
            f"This site has {'several admins' if admins else 'no admin'}. Say who acts, with --as USER."
        )
    return admins[0]
