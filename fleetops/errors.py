class Refusal(Exception):
    """Something that the user can put right. Its text is one line, with the cause and the remedy."""
