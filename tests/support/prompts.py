"""Text for prompts of a chosen size. Each word is one token of the tests' model."""

import random

_TEXT = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work government number
night point home water room mother area money story fact month lot right study book eye job word
business issue side kind head house service friend father power hour game line
"""
WORDS = _TEXT.split()


def text(tokens, seed):
    return " ".join(random.Random(str(seed)).choices(WORDS, k=tokens))


def conversation(name, turns, *, system=None, each=100):
    """Up to the user's message of that turn."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for number in range(2 * turns - 1):
        role = "assistant" if number % 2 else "user"
        messages.append({"role": role, "content": text(each, f"{name} {number}")})
    return messages
