"""How `make bench` rewrites its page."""

from pathlib import Path

from bench import report

PAGE = Path(__file__).parents[2] / "docs/performance.md"
KERNELS = """
| Forward | halotile, ms | Speed-up |
| --- | --- | --- |
| attention, long | 1 | 8.00x |
| attention, short | 1 | 0.50x |

| Forward and backward | Speed-up | Of the limit |
| --- | --- | --- |
| group_norm, \\1 | 2.00x | 50% |
"""


def test_a_part_replaces_its_own_tables_and_the_targets_and_nothing_else(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE.read_text())
    report.update(page, "kernels", "A machine.", KERNELS)
    text = page.read_text()
    assert report.block_of(text, "kernels")[0] == f"A machine.\n{KERNELS}"
    assert "| Attention, forward | 2.00x | 0.50x | 1.3x, no row under 1x | **no** |" in text
    assert "| GroupNorm + SiLU | 2.00x |  | 2x, no row under 2x | yes |" in text
    assert "| Attention, with backward | unmeasured |" in text
    assert "| Depthwise | unmeasured |" in text
    assert page.with_suffix(".png").stat().st_size > 0

    def rest(whole):
        return report.with_block(report.with_block(whole, "kernels", ""), "targets", "")

    assert rest(text) == rest(PAGE.read_text())


def test_the_pages_targets_follow_from_its_tables(capsys):
    text = PAGE.read_text()
    report.print_targets(text)
    assert capsys.readouterr().out.strip() == report.block_of(text, "targets")[0].strip()
    assert "unmeasured" not in report.block_of(text, "targets")[0]
