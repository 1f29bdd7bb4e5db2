import secrets

from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError

from fleetops.access.models import User
from fleetops.errors import Refusal


def random_password() -> str:
    return "-".join(secrets.token_hex(3) for _ in range(4))


def add_user(name: str, password: str | None, *, admin: bool = False) -> User:
    """With no password, the user cannot log in until given one."""
    user = User(username=name, is_superuser=admin)
    user.set_password(password)
    try:
        user.full_clean()
        if password is not None:
            validate_password(password)
    except ValidationError as error:
        raise Refusal(f"Cannot add the user {name!r}. {' '.join(error.messages)}") from None
    user.save()
    return user


def user_named(name: str) -> User:
    try:
        return User.objects.get(username=name)
    except User.DoesNotExist:
        raise Refusal(f"There is no user {name!r}. See `user list`, or add them with `user add`.") from None


def only_admin() -> User:
    admins = list(User.objects.filter(is_superuser=True, is_active=True)[:2])
    if len(admins) != 1:
        raise Refusal(
            f"This site has {'several admins' if admins else 'no admin'}. Say who acts, with --as USER."
        )
    return admins[0]
