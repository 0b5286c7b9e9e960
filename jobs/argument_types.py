"""The kinds of value that options take, each with its checks."""

import json
import os
import re
from typing import Any

import click

from batchgen.pipeline.shard import Shard


class Text(click.ParamType):
    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value or value != value.encode(errors="replace").decode():
            self.fail("it must be valid Unicode, and not empty", param, ctx)
        return value

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # a stop string may hold spaces


class Columns(Text):
    name = "col,..."


class TextOrFile(Text):
    name = "text|@file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value.startswith("@"):
            value = self._read(value[1:], param, ctx).removesuffix("\n")  # editors end a file with one
        return super().convert(value, param, ctx)

    def _read(self, path: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
                return file.read()
        except OSError as error:
            self.fail(f"cannot read {path}: {error.strerror}", param, ctx)
        except ValueError:
            self.fail(f"{path} is not text in UTF-8", param, ctx)


class Schema(TextOrFile):
    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        is_inline = value.lstrip().startswith("{")
        text = Text.convert(self, value if is_inline else self._read(value.removeprefix("@"), param, ctx), param, ctx)
        try:
            json.loads(text)
        except (ValueError, RecursionError) as error:
            self.fail(f"{'it' if is_inline else value} is not valid JSON: {error}", param, ctx)
        return text


class Labels(Text):
    name = "a,b,c"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = super().convert(value, param, ctx)
        if not re.match(r'\s*\[\s*"', text):
            return tuple(label.strip() for label in text.split(","))
        return text  # a JSON list, which is checked as a row's own would be


class Size(click.ParamType):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", str(value), re.IGNORECASE)
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a size such as 512MB or 4GB", param, ctx)
        return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


class Duration(click.ParamType):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text, number = str(value), r"\d+(?:\.\d+)?"
        if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text) or re.fullmatch(
            rf"(?=.)(?:({number})d)?(?:({number})h)?(?:({number})m)?(?:({number})s?)?", text
        ):
            return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
        self.fail(f"{value!r} is not a time such as 90, 45m, 1h30m or 03:50:00", param, ctx)


class ShardNumber(click.ParamType):
    name = "i/n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Shard:
        try:
            return Shard.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Gpus(click.ParamType):
    name = "n|all"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if not re.fullmatch(r"all|[1-9]\d{0,3}", value):
            self.fail(f"{value!r} is not `all` or a count from 1. Choose GPUs with CUDA_VISIBLE_DEVICES", param, ctx)
        return value if value == "all" else int(value)


class RayAddress(click.ParamType):
    name = "address"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", value):
            self.fail(f"{value!r} is not `auto` or the HOST:PORT of a cluster's head", param, ctx)
        return value
