"""Keeps names from files and arguments from being read as a terminal's commands."""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
