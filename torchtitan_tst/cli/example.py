"""`tst example FOLDER`"""

from pathlib import Path

from torchtitan_tst.cli.parsing import parse


def command(folder: Path, /) -> None:
    """Write some text, a tokenizer and a scoring task to practise on. Nothing is downloaded.

    Args:
        folder: A new or empty folder.
    """
    from torchtitan_tst.demo.example import write_example

    write_example(folder)
    print(f"{folder / 'train.jsonl'}: the source of Python's standard library, one module a line")
    print(f"{folder / 'held-out.jsonl'}: a few more modules, to measure a model on")
    print(f"{folder / 'tokenizer'}: a small tokenizer for that text")
    print(f"{folder / 'next_line.yaml'}: a task for `tst eval`, which asks which of four lines comes next")


def main(args: list[str]) -> None:
    """Run `tst example` on the arguments that follow its name."""
    parse(command, args=args, prog="tst example")
