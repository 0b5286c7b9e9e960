"""Draws `docs/speed.svg` from the first table of `docs/performance.md`."""

from itertools import dropwhile, takewhile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, TOP, ROW, UNIT = 270, 56, 22, 30  # in pixels; UNIT is vLLM's speed


def read_jobs() -> list[tuple[str, str, float]]:
    """Each one's model, if it differs from the one before, its workload and its speed-up."""
    lines = (DOCS / "performance.md").read_text("utf-8").splitlines()
    table = takewhile(lambda line: line.startswith("|"), dropwhile(lambda line: not line.startswith("|"), lines))
    names, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
    jobs = [dict(zip(names, row, strict=True)) for row in rows]
    return [(job["model"].partition(",")[0], job["workload"], float(job["speed-up"])) for job in jobs]


def draw(jobs: list[tuple[str, str, float]]) -> str:
    width, bottom = LEFT + 50 + round(UNIT * max(speed for *_, speed in jobs)), TOP + ROW * len(jobs)
    shapes = [
        f'<rect width="{width}" height="{bottom + 12}" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">batchgen\'s speed, as a multiple of tuned vLLM\'s, on one H100</text>',
    ]
    for index, (model, workload, speed) in enumerate(jobs):
        y, length = TOP + ROW * index, round(UNIT * speed)
        shapes += [
            f'<text x="12" y="{y + 13}">{model}</text>' * bool(model),
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{workload}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 5}" fill="#3b7dd8"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 13}">{speed}</text>',
        ]
    shapes += [
        f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{TOP - 10}" text-anchor="middle">vLLM</text>',
    ]
    frame = f'width="{width}" height="{bottom + 12}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *filter(None, shapes), "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(read_jobs()), "utf-8")
