"""A password validator for the weak passwords that Django's validators accept."""

import re

from django.core.exceptions import ValidationError

MIN_DISTINCT_CHARACTERS = 4


class ObviousPasswordValidator:
    def validate(self, password: str, user: object = None) -> None:
        if len(set(password)) < MIN_DISTINCT_CHARACTERS:
            raise ValidationError("This password has too few different characters.")
        if re.fullmatch(r"[\W\d_]{0,6}fleetops[\W\d_]{0,6}", password, re.IGNORECASE):
            raise ValidationError("This password is too close to the name fleetops.")

    def get_help_text(self) -> str:
        return "Your password cannot be a few repeated characters, or the name fleetops."
