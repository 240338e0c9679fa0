"""One module for each command, with a `main(argv)`."""

import argparse


def command_parser(name: str, description: str, examples: str) -> argparse.ArgumentParser:
    """Its help keeps the line breaks of both texts."""
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(
        f"hftrain {name}", description=description, epilog=examples, formatter_class=formatter
    )
